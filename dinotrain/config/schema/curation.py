"""The settings of `dinotrain curate`."""

from dataclasses import dataclass

from dinotrain.config import conditions
from dinotrain.config.fields import setting
from dinotrain.config.network import NETWORK_HELP
from dinotrain.config.schema.inference import InferenceSettings

DINOV3_LEVELS = [200_000_000, 8_000_000, 800_000, 100_000, 25_000]
HIERARCHIES = 32  # what `balance.hierarchies=null` means
RECALL = 0.95  # what `search.recall=null` means
_LAYOUT_WEIGHT = 0.4


@dataclass
class DuplicatesConfig:
    remove: bool = setting(True, "Remove duplicates within the pool. False keeps every copy.")
    model: str | None = setting(
        None, "A copy-detection model, in any form that `model` takes; null: `model`.", is_path=True, takes_url=True
    )
    image_size: int | None = setting(
        None,
        "Side of the images for that model; null: `image_size`, but at most 128 if `model` is used.",
        least=1,
        most=8192,
    )
    turns: bool = setting(True, "Also query with each image flipped, and turned by ±8°, 90°, 180° and 270°.")
    layout_weight: float = setting(
        _LAYOUT_WEIGHT,
        "The share of the cosine similarity that comes from an 8 × 8 thumbnail. 0 suits a copy-detection model.",
        least=0,
        most=1,
    )
    threshold: float = setting(0.86, "The lowest cosine similarity at which two images are copies.", above=0, most=1)
    margin: float = setting(
        0.3,
        "A copy must also be nearly identical, or lie within this share of the distance to the 32nd neighbour. 1 "
        "turns this test off.",
        above=0,
        most=1,
    )
    network: str = setting("teacher", NETWORK_HELP.format("duplicates.model"))
    check_pixels: bool | None = setting(
        None,
        "Copies must also match in their pixels; null: true unless `layout_weight` is below its default.",
        in_repr=False,
    )

    @property
    def checks_pixels(self) -> bool:
        """A lower weight asks for cropped copies, whose pixels do not line up."""
        return self.layout_weight >= _LAYOUT_WEIGHT if self.check_pixels is None else self.check_pixels


@dataclass
class RetrievalConfig:
    by: str = setting(
        "auto",
        "Retrieve the seeds' nearest `neighbours`, or images of their `clusters`. `auto`: by neighbours if those "
        "could fill `limit`.",
        choices=("auto", "neighbours", "clusters"),
    )
    neighbours: int = setting(
        4, "Pool images to retrieve for each seed image.", least=1, most=1024, applies_when=conditions.BY_NEIGHBOURS
    )
    clusters: int | None = setting(
        None,
        "Number of clusters; null: one for every 50 images, and at most 100,000.",
        least=1,
        most=10**9,
        applies_when=conditions.BY_CLUSTERS,
    )
    per_cluster: int = setting(
        10_000, "The most images to take from one cluster.", least=1, most=10**12, applies_when=conditions.BY_CLUSTERS
    )
    limit: int | None = setting(
        None,
        "The most images to retrieve by clusters for one seed set; null: a twentieth of the pool, up to 1M.",
        least=1,
        most=10**12,
        applies_when=conditions.BY_CLUSTERS,
    )


@dataclass
class BalanceConfig:
    levels: list[int] | None = setting(
        None,
        "Number of clusters on each level, from the bottom; null: chosen from the pool's size.",
        least=1,
        most=10**10,
    )
    preset: str | None = setting(None, "Use the five levels of the DINOv3 paper.", choices=("dinov3",))
    resamplings: int = setting(10, "Rounds of resampling on each level.", least=0, most=1000)
    split_size: int = setting(
        16_384,
        "A k-means with more images than this, or with 8 times more centroids, first splits them into coarse clusters.",
        least=8,
        most=10**12,
        applies_when=conditions.KMEANS,
    )
    hierarchies: int | None = setting(
        None,
        "Number of times that the small levels are clustered. The results vote on the selection; null: 32.",
        least=1,
        most=1000,
    )
    sampling: str | None = setting(
        None,
        "`spread` takes images that lie far apart, and `random` fills the paper's quotas at random. `auto` or null: "
        "`spread`, unless the pool was split into coarse clusters.",
        choices=("auto", "spread", "random"),
    )


@dataclass
class SearchConfig:
    cell_size: int = setting(4096, "The most vectors in a cell of the index.", least=2, most=10**12)
    probes: int = setting(
        8, "The fewest cells searched for each query; with all of them the search is exact.", least=1, most=10**9
    )
    recall: float | None = setting(
        None, "Search more cells until a sample finds this share of its true neighbours; null: 0.95.", least=0, most=1
    )


@dataclass
class CurateSettings(InferenceSettings):
    out: str = setting(
        "", "The folder for the selection, and for the saved work of each stage.", is_path=True, required=True
    )
    size: int | None = setting(None, "Images in the balanced part; null: no balancing.", least=1, most=10**12)
    seeds: list[str] = setting(
        [],
        "A set of images for which similar ones are retrieved from the pool; may be repeated.",
        is_path=True,
        is_text=True,
        takes_url=True,
    )
    exclude: list[str] = setting(
        [],
        "An evaluation set whose copies are removed from the pool; may be repeated.",
        is_path=True,
        is_text=True,
        takes_url=True,
    )
    curated: list[str] = setting(
        [], "A set that is added to the mixture unchanged; may be repeated.", is_path=True, is_text=True, takes_url=True
    )
    stage: str = setting(
        "all",
        "Run only this stage and the stages that it needs.",
        choices=("all", "embed", "duplicates", "retrieve", "balance"),
    )
    seed: int = setting(0, "Seed of the clustering and sampling.", least=0, below=2**63)
    duplicates: DuplicatesConfig = setting(
        DuplicatesConfig(), "Deduplication.", applies_when=conditions.DUPLICATE_SEARCH
    )
    retrieval: RetrievalConfig = setting(
        RetrievalConfig(), "Retrieval of images like those in `seeds`.", applies_when=conditions.RETRIEVAL
    )
    balance: BalanceConfig = setting(
        BalanceConfig(), "Balancing by hierarchical k-means.", applies_when=conditions.BALANCING
    )
    search: SearchConfig = setting(
        SearchConfig(), "The nearest-neighbour index.", applies_when=conditions.NEIGHBOUR_SEARCH
    )
