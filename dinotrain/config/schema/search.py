"""The settings of `dinotrain search`."""

from dataclasses import dataclass

from dinotrain.config.fields import setting
from dinotrain.config.schema.curation import RECALL
from dinotrain.config.schema.inference import InferenceSettings


@dataclass
class SearchSettings(InferenceSettings):
    pool: str = setting("", "The features to search: a folder that `embed` wrote.", is_path=True, required=True)
    out: str = setting("hits.csv", "The table to write.", is_path=True)
    k: int = setting(10, "Number of nearest images for each query.", least=1, most=10**4)
    recall: float = setting(
        RECALL, "The share of the true nearest images that a search must find. With 1 it is exact.", above=0, most=1
    )
