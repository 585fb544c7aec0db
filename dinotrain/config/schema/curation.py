"""The settings of `dinotrain curate`."""

from dataclasses import dataclass

from dinotrain.config.fields import setting
from dinotrain.config.network import NETWORK_HELP
from dinotrain.config.schema.inference import InferenceSettings

DINOV3_LEVELS = [200_000_000, 8_000_000, 800_000, 100_000, 25_000]
HIERARCHIES, RECALL = 32, 0.95
_LAYOUT_WEIGHT = 0.4


@dataclass
class DuplicatesConfig:
    remove: bool = setting(True, "False keeps every copy.")
    model: str | None = setting(
        None, "A copy-detection model, in any form that `model` takes; null: `model`.", is_path=True, takes_url=True
    )
    image_size: int | None = setting(
        None, "Side of its view; null: `image_size`, or for `model` at most 128.", least=1, most=8192
    )
    turns: bool = setting(True, "Also query with each image flipped, and turned by ±8°, 90°, 180° and 270°.")
    layout_weight: float = setting(
        _LAYOUT_WEIGHT,
        "The part of the cosine that comes from an 8 × 8 thumbnail; 0 suits a copy-detection model.",
        least=0,
        most=1,
    )
    threshold: float = setting(0.86, "The least cosine between copies.", above=0, most=1)
    margin: float = setting(
        0.3,
        "A copy is also at most this share as far as the 32nd neighbour, or all but identical; 1: any.",
        above=0,
        most=1,
    )
    network: str = setting("teacher", NETWORK_HELP.format("duplicates.model"))
    check_pixels: bool | None = setting(
        None, "Copies must also match in their pixels; null: unless `layout_weight` is lowered.", in_repr=False
    )

    @property
    def checks_pixels(self) -> bool:
        """A lower weight asks for cropped copies, whose pixels do not line up."""
        return self.layout_weight >= _LAYOUT_WEIGHT if self.check_pixels is None else self.check_pixels


@dataclass
class RetrievalConfig:
    by: str = setting(
        "auto", "`auto`: by neighbours if those could fill `limit`.", choices=("auto", "neighbours", "clusters")
    )
    neighbours: int = setting(4, "Pool images for each seed image.", least=1, most=1024)
    clusters: int | None = setting(None, "null: one for 50 images, and at most 100,000.", least=1, most=10**9)
    per_cluster: int = setting(10_000, "At most so many images come from a cluster.", least=1, most=10**12)
    limit: int | None = setting(
        None, "Images by clusters for one seed set; null: a twentieth of the pool, up to 1M.", least=1, most=10**12
    )


@dataclass
class BalanceConfig:
    levels: list[int] | None = setting(
        None, "Clusters on each level, from the bottom; null: by the pool's size.", least=1, most=10**10
    )
    preset: str | None = setting(None, "The paper's five levels.", choices=("dinov3",))
    resamplings: int = setting(10, "Rounds of resampling on each level.", least=0, most=1000)
    split_size: int = setting(
        16_384, "More images, or 8 times more centroids, are first split into coarse clusters.", least=8, most=10**12
    )
    hierarchies: int | None = setting(
        None, "So many versions of the small levels vote on the selection; null: 32.", least=1, most=1000
    )
    sampling: str | None = setting(
        None,
        "`spread` takes images far apart; `random` fills the paper's quotas; `auto` or null: `spread` unless split.",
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
    out: str = setting("", "The folder for the selection and the stages' work.", is_path=True, required=True)
    size: int | None = setting(None, "Images in the balanced part; null: no balancing.", least=1, most=10**12)
    seeds: list[str] = setting(
        [], "A set whose like is retrieved from the pool; may be repeated.", is_path=True, is_text=True, takes_url=True
    )
    exclude: list[str] = setting(
        [], "An evaluation set whose copies are removed; may be repeated.", is_path=True, is_text=True, takes_url=True
    )
    curated: list[str] = setting(
        [], "A set that joins the mixture as it is; may be repeated.", is_path=True, is_text=True, takes_url=True
    )
    stage: str = setting(
        "all", "Run only this stage, and what it needs.", choices=("all", "embed", "duplicates", "retrieve", "balance")
    )
    seed: int = setting(0, "Seed of the clustering and sampling.", least=0, below=2**63)
    duplicates: DuplicatesConfig = setting(DuplicatesConfig(), "Removing copies.")
    retrieval: RetrievalConfig = setting(RetrievalConfig(), "Retrieving by seed sets.")
    balance: BalanceConfig = setting(BalanceConfig(), "Hierarchical k-means.")
    search: SearchConfig = setting(SearchConfig(), "The nearest-neighbour index.")
