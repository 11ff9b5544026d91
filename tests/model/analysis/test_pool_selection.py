import numpy as np
import pytest

from boxloop_model.analysis.pool_scan.selection import (
    EmbeddingBlock,
    SelectionInputs,
    compute_priorities,
    compute_round_sizes,
    select_candidates,
)

CHANNEL_COUNT = 64
RARE_CLUSTER = 5


class SyntheticPool:
    """600 embeddings in five equal clusters, and four in RARE_CLUSTER. The first 100 are assessed."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.centers = self.rng.uniform(60, 190, (6, CHANNEL_COUNT))
        self.clusters = np.array([*(np.arange(596) % 5), *[RARE_CLUSTER] * 4])
        self.embeddings = self.draw(self.clusters)
        self.inputs = SelectionInputs(
            background=self.embeddings[:300],
            assessed=self.embeddings[:100],
            priorities=(self.clusters[:100] == 2).astype(float),
            labeled=self.embeddings[:0],
            labeled_classes=np.zeros((0, 1), bool),
        )

    def draw(self, clusters):
        return (
            (self.centers[clusters] + self.rng.normal(0, 20, (len(clusters), CHANNEL_COUNT)))
            .clip(0, 255)
            .astype("uint8")
        )

    def select(self, count, block_count=1, **changes):
        blocks = [EmbeddingBlock(ids, self.embeddings[ids]) for ids in np.array_split(np.arange(100, 600), block_count)]
        return select_candidates(self.inputs._replace(**changes), blocks, count)


@pytest.fixture(params=range(8))
def pool(request):
    return SyntheticPool(request.param)


def test_the_selection_follows_the_priorities_and_includes_an_unseen_cluster_for_any_block_size(pool):
    selected_ids = pool.select(30)
    assert len(set(selected_ids)) == 30
    assert (pool.clusters[selected_ids] == 2).sum() >= 20
    assert RARE_CLUSTER in pool.clusters[selected_ids]
    assert set(pool.select(30, block_count=7)) == set(selected_ids)


def test_a_search_example_or_a_rare_class_finds_its_cluster(pool):
    no_scores = {"assessed": pool.embeddings[:0], "priorities": np.zeros(0)}
    assert pool.select(4, **no_scores) == []
    assert set(pool.select(4, search_examples=[pool.draw([RARE_CLUSTER])], **no_scores)) == {596, 597, 598, 599}
    labeled_classes = np.array([[False, True]] + [[True, False]] * 19)
    labeled = pool.draw([RARE_CLUSTER] + [0] * 19)
    assert set(pool.select(4, labeled=labeled, labeled_classes=labeled_classes, **no_scores)) == {596, 597, 598, 599}


def test_copies_of_one_image_are_selected_once(pool):
    (best_id,) = pool.select(1)
    pool.embeddings[200:210] = pool.embeddings[best_id]
    assert len({best_id, *range(200, 210)}.intersection(pool.select(30))) == 1


def test_priorities_follow_the_head_of_the_order_whichever_way_the_scores_run():
    for scores in ([3.0, 2.0, 1.0], [1.0, 2.0, 3.0]):
        priorities = compute_priorities(dict(enumerate(scores)), head_ids=[0])
        assert priorities[0] > priorities[1] > priorities[2]
    assert compute_priorities(dict.fromkeys(range(3)), head_ids=[1]) == {0: 0, 1: 1, 2: 0}
    assert compute_priorities({}, []) == {}


def test_the_parts_of_a_candidate_pool_add_up_and_one_is_always_random():
    for count in range(1, 100):
        sizes = compute_round_sizes(count)
        assert (sum(sizes), sizes.random_count >= 1, min(sizes) >= 0) == (count, True, True)
