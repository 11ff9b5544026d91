"""Stores the queries of the similarity search, which the page calls examples, and their uploaded images."""

from collections.abc import Mapping, Sequence

from boxloop.server.dashboard.images import encode_thumbnail
from boxloop.storage.project_directory import ProjectDirectory
from boxloop.storage.project_settings import MAX_SIMILARITY_QUERIES, SimilarityQuery
from boxloop_model.data.images import compute_content_hash, decode_image
from boxloop_model.errors import BoxloopError
from boxloop_model.utils.files import write_atomically


def check_query_count(count: int) -> None:
    if count > MAX_SIMILARITY_QUERIES:
        raise BoxloopError(f"A search takes at most {MAX_SIMILARITY_QUERIES} examples, not {count}. Remove some first.")


def encode_uploads(files: Sequence[bytes]) -> dict[str, bytes]:
    """Convert image files to JPEG thumbnails, and return those by content hash."""
    thumbnails = [encode_thumbnail(decode_image(file)) for file in files]
    return {compute_content_hash(jpeg): jpeg for jpeg in thumbnails}


def replace_queries(
    project_directory: ProjectDirectory, queries: Sequence[SimilarityQuery], uploads: Mapping[str, bytes]
) -> None:
    """Store `queries` and a query for each of `uploads`, without duplicates, in place of the project's queries."""
    upload_queries = [SimilarityQuery(upload=content_hash) for content_hash in uploads]
    queries_by_json = {query.model_dump_json(): query for query in [*queries, *upload_queries]}
    distinct_queries = list(queries_by_json.values())
    check_query_count(len(distinct_queries))
    for content_hash, jpeg in uploads.items():
        write_atomically(project_directory.uploads_directory / content_hash, jpeg)
    project_directory.update_settings(similarity_queries=distinct_queries)
    _delete_unused_uploads(project_directory, distinct_queries)


def _delete_unused_uploads(project_directory: ProjectDirectory, queries: Sequence[SimilarityQuery]) -> None:
    used_names = {query.upload for query in queries}
    # The pattern skips the temporary files of concurrent writes.
    for path in project_directory.uploads_directory.glob("[!.]*"):
        if path.name not in used_names:
            path.unlink(missing_ok=True)
