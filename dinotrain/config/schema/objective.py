"""The settings of the loss, of its neighbour term, of Gram anchoring and of distillation."""

from dataclasses import dataclass

from dinotrain.config import conditions
from dinotrain.config.fields import MAX_BATCH, MAX_CROP_SIZE, Flag, setting
from dinotrain.config.network import NETWORK_HELP
from dinotrain.config.schema.schedule import Duration


@dataclass
class LossConfig:
    targets: str = setting(
        "sinkhorn",
        "How the teacher's targets are normalised: by Sinkhorn-Knopp or by centering.",
        choices=("sinkhorn", "centering"),
        flags=Flag.CARRIED,
    )
    sinkhorn_rounds: int = setting(
        3,
        "Iterations of Sinkhorn-Knopp.",
        least=1,
        most=1000,
        applies_when=(conditions.SINKHORN, conditions.PROTOTYPE_LOSS),
    )
    centre_momentum: float = setting(
        0.9, "Momentum of the centres.", least=0, most=1, applies_when=conditions.CENTERING
    )
    centre_patches: str = setting(
        "masked",
        "Which patches the patch centre averages.",
        choices=("masked", "all"),
        applies_when=(conditions.PATCH_LOSS, conditions.CENTERING),
    )
    student_temperature: float = setting(
        0.1, "The student's temperature.", above=0, applies_when=conditions.PROTOTYPE_LOSS
    )
    dino_weight: float = setting(
        1.0,
        "Weight of the DINO loss, or of matching the teacher's CLS feature.",
        least=0,
        applies_when=conditions.HEADS,
    )
    ibot_weight: float = setting(
        1.0,
        "Weight of the iBOT loss, or of matching the teacher's patch features.",
        least=0,
        applies_when=conditions.PATCH_LOSS,
    )
    koleo_weight: float = setting(0.1, "Weight of the KoLeo loss on each global crop.", least=0)
    koleo_group: int | None = setting(
        None,
        "Number of images that KoLeo, KDE and SIGReg compare with each other; null: a micro-batch.",
        least=2,
        most=MAX_BATCH,
        applies_when=conditions.REGULARISER,
    )
    kde_weight: float = setting(
        0.0, "Weight of the kernel density (KDE) loss, usually 0.05 in place of KoLeo.", least=0
    )
    kde_kappa: float = setting(
        5.0, "Concentration of the KDE loss's kernel.", above=0, most=10_000, applies_when=conditions.KDE_LOSS
    )
    sigreg_weight: float = setting(
        0.0, "Weight of SIGReg on each global view, usually 0.05 in place of KoLeo.", least=0
    )

    @property
    def has_regulariser(self) -> bool:
        """Whether a regulariser that spreads the features apart is on: KoLeo, KDE or SIGReg."""
        return bool(self.koleo_weight or self.kde_weight or self.sigreg_weight)


@dataclass
class NeighboursConfig:
    weight: float = setting(
        0.0, "Weight of the neighbour loss, in which each crop picks its image's nearest neighbours.", least=0
    )
    count: int = setting(
        20, "Neighbours of an image, including itself. There is at most 1 for every 50 images in the memory.", least=1
    )
    temperature: float = setting(0.1, "Temperature of the softmax over the memory.", above=0)
    momentum: float = setting(
        0.5, "The share of an image's stored feature that is kept when the image is drawn.", least=0, most=1
    )
    max_image_size: int | None = setting(
        None,
        "The memory embeds images at the usual size of the starting weights, but at most at this size, and at least "
        "at `crops.global_size`; null: `crops.global_size`.",
        least=1,
        applies_when=conditions.INIT_WEIGHTS,
    )
    memory_size: int = setting(
        8192,
        "Images whose features are stored. A larger set is taken in rounds of this many images.",
        least=2,
        most=2**20,
        flags=Flag.FIXED,
    )


@dataclass
class GramConfig:
    weights: str | None = setting(
        None,
        "The run or weights that the Gram teacher comes from; null: this run, or `init.weights`.",
        is_path=True,
        takes_url=True,
    )
    crop_size: int | None = setting(
        None,
        "Side of the Gram teacher's crops; null: twice the global crop.",
        least=1,
        most=MAX_CROP_SIZE,
        applies_when=conditions.ONE_GRAM_SIZE,
    )
    refresh_every: int = setting(
        10_000, "Steps between refreshes, which copy the EMA model into the Gram teacher.", least=1
    )
    first_refresh: int = setting(0, "There is no refresh before this step.", least=0)
    max_refreshes: int | None = setting(3, "Number of refreshes; null: no limit.", least=0)
    start_step: int = setting(0, "Steps before the Gram loss begins. Until then it costs nothing.", least=0)
    anchor_step: int | None = setting(
        None,
        "The step of the snapshot that the Gram teacher starts from; null: the newest weights, or with "
        "`init.carry=everything` the snapshot nearest to a fifth of the earlier stage.",
        least=1,
    )
    reduction: str = setting(
        "mean",
        "How the loss is reduced over a crop's patch similarities. The paper has `sum`.",
        choices=("mean", "sum"),
    )
    network: str = setting("teacher", NETWORK_HELP.format("gram.weights"), applies_when=conditions.GRAM_FILE)


@dataclass
class DistillConfig:
    teacher: str | None = setting(
        None,
        "The frozen teacher: a run, a checkpoint or a released model.",
        is_path=True,
        takes_url=True,
        flags=Flag.FIXED,
        common=True,
    )
    head_training: Duration = setting(
        Duration(share=0.2, most_steps=2000),
        "How long heads are first trained for a teacher that has none.",
        applies_when=(conditions.FROZEN_TEACHER, conditions.PROTOTYPE_LOSS),
    )
    ranks: int = setting(
        1,
        "With several students: this student's share of the ranks.",
        least=1,
        shapes_result=False,
        most=10**6,
        flags=Flag.PER_STUDENT,
        applies_when=conditions.SEVERAL_STUDENTS,
    )
    is_shared: bool = setting(
        False, "Marks the run of one of several `students`. dinotrain sets it.", flags=Flag.INTERNAL
    )
    network: str = setting(
        "teacher", NETWORK_HELP.format("distill.teacher"), flags=Flag.FIXED, applies_when=conditions.TEACHER_FILE
    )
    loss: str = setting(
        "prototypes",
        "The student predicts the teacher's distribution over `prototypes`, as in the papers, or its `features` "
        "through linear heads.",
        choices=("prototypes", "features"),
        flags=Flag.FIXED,
    )
