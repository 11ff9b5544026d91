"""Lists the projects of a Label Studio."""

from itertools import count

from boxloop.label_studio.client import LabelStudioClient

PROJECT_PAGE_SIZE = 100


def list_project_titles(client: LabelStudioClient) -> dict[int, str]:
    """Return the title of each project that the token can see, by ascending id."""
    titles: dict[int, str] = {}
    for page in count(1):
        parameters = {"page": page, "page_size": PROJECT_PAGE_SIZE, "ordering": "id", "include": "id,title"}
        body = client.call("GET", "/api/projects/", params=parameters)
        titles |= {project["id"]: project["title"] or "" for project in body["results"]}
        if not body["next"]:
            break
    return dict(sorted(titles.items()))
