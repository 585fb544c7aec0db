"""The settings that say where a run is kept, how long it is, what it starts from, and how large its batch is."""

from dataclasses import dataclass

from dinotrain.config import conditions
from dinotrain.config.fields import MAX_BATCH, MAX_EPOCHS, MAX_STEPS, Flag, setting
from dinotrain.config.network import NETWORK_HELP


@dataclass
class AutoConfig:
    epochs: float | None = setting(
        None,
        "The run's length in epochs, if neither `run.steps` nor `run.epochs` is set.",
        above=0,
        most=MAX_EPOCHS,
        applies_when=conditions.AUTO_LENGTH,
    )
    least_steps: int = setting(
        1, "The fewest steps of such a run.", least=1, most=MAX_STEPS, applies_when=conditions.AUTO_LENGTH
    )
    most_steps: int = setting(
        MAX_STEPS, "The most steps of such a run.", least=1, most=MAX_STEPS, applies_when=conditions.AUTO_LENGTH
    )


@dataclass
class RunConfig:
    dir: str | None = setting(
        None,
        "The run folder, or an s3:// or gs:// URL; null: `runs/<name>`.",
        is_path=True,
        takes_url=True,
        shapes_result=False,
        flags=Flag.ONE_START,
        common=True,
    )
    steps: int | None = setting(None, "Length of the run in steps.", least=1, most=MAX_STEPS, common=True)
    epochs: float | None = setting(None, "Length of the run in epochs.", above=0, most=MAX_EPOCHS, common=True)
    auto: AutoConfig = setting(AutoConfig(), "How a new run takes its length from the number of images.")
    stop_at: int | None = setting(
        None,
        "Save and stop after this step; the schedules do not change.",
        least=1,
        shapes_result=False,
        flags=Flag.ONE_START,
        common=True,
    )
    needs: list[str] = setting(
        [],
        "Settings that a new run of this recipe must be given.",
        is_text=True,
        shapes_result=False,
        flags=Flag.INTERNAL | Flag.UNRECORDED,
    )
    accept_changes: bool = setting(
        False,
        "Resume although the data or a setting that alters the result has changed.",
        shapes_result=False,
        flags=Flag.ONE_START,
    )
    recipe: str | None = setting(
        None,
        "The recipe that was chosen, whatever `name` is. dinotrain sets it.",
        shapes_result=False,
        flags=Flag.INTERNAL,
    )
    from_: str | None = setting(
        None,
        "A checkpoint to fork into `run.dir`, with its whole state and settings.",
        is_path=True,
        takes_url=True,
        shapes_result=False,
        flags=Flag.NOT_FORKED | Flag.UNRECORDED,
        common=True,
    )
    skip: list[int] | None = setting(
        None,
        "Skip the batches of the steps [first,last]. Later batches take their place.",
        least=1,
        length=2,
        most=MAX_STEPS,
        flags=Flag.NOT_FORKED,
    )
    extend: bool = setting(
        False,
        "When a run gets a new length, stretch the rest of its schedules so that no value jumps.",
        shapes_result=False,
        flags=Flag.ONE_START,
    )


@dataclass
class BatchConfig:
    size: int = setting(
        256, "The global batch size: images in one step, over all ranks.", least=1, most=MAX_BATCH, common=True
    )
    micro: int = setting(
        64,
        "Images in one forward pass, among which KoLeo finds its neighbours. Gradient accumulation makes up "
        "`batch.size`.",
        least=1,
        most=MAX_BATCH,
        flags=Flag.PER_STUDENT,
        common=True,
    )


@dataclass
class InitConfig:
    weights: str | None = setting(
        None,
        "The run, checkpoint, folder, file or Hugging Face id that a new run starts from.",
        is_path=True,
        takes_url=True,
        flags=Flag.PER_STUDENT,
        common=True,
    )
    carry: str = setting(
        "backbone",
        "What is taken from `init.weights`. `backbone`: the teacher's backbone. `teacher`: also its heads, as is "
        "usual for an official file. `everything`: also the student, the optimizer and the data position.",
        choices=("backbone", "teacher", "everything"),
        applies_when=conditions.INIT_WEIGHTS,
    )
    resize_table: bool = setting(
        False,
        "Resize the position table of `init.weights` to this run's global crops.",
        applies_when=(conditions.INIT_WEIGHTS, conditions.POSITION_TABLE),
    )
    first_step: int = setting(
        0,
        "Steps of earlier stages, whose random draws this run continues. dinotrain sets it.",
        least=0,
        most=MAX_STEPS,
        flags=Flag.INTERNAL,
    )
    network: str = setting(
        "teacher", NETWORK_HELP.format("init.weights"), flags=Flag.PER_STUDENT, applies_when=conditions.INIT_FILE
    )
