"""The settings of a site: what `launch` asks SLURM for, and what `plan` assumes."""

from dataclasses import dataclass

from dinotrain.config import conditions
from dinotrain.config.fields import Flag, setting


@dataclass
class ClusterConfig:
    launcher: str = setting("slurm", "Submit to SLURM, or start processes on this machine.", choices=("slurm", "local"))
    nodes: int = setting(1, "Number of nodes.", least=1, most=16_384, common=True)
    gpus_per_node: int | None = setting(
        8, "GPUs to ask for on each node; null: those of this machine.", least=0, most=256, common=True
    )
    ranks_per_node: int | None = setting(
        None, "Processes on each node; null: one for each GPU that the batch can use.", least=1, most=1024
    )
    cpus_per_rank: int = setting(
        10, "CPU cores for each process and its loader workers.", least=1, most=4096, applies_when=conditions.SLURM
    )
    memory_gib: int | None = setting(
        None,
        "Memory of each node; 0: all of it; null: the site's default.",
        least=0,
        most=10**6,
        applies_when=conditions.SLURM,
    )
    hours: float = setting(
        24.0,
        "Time limit of one job, after which it is requeued.",
        above=0,
        most=10**5,
        applies_when=conditions.SLURM,
        common=True,
    )
    signal_delay_s: int = setting(
        300,
        "Seconds before the time limit at which the job is told to stop. Two steps and a save must fit.",
        least=1,
        most=65535,
    )
    max_crashes: int = setting(
        3,
        "How often the job is requeued after a crash or a hang, if it saves no new checkpoint in between.",
        least=0,
        applies_when=conditions.SLURM,
    )
    partition: str | None = setting(None, "SLURM partition.", applies_when=conditions.SLURM, common=True)
    account: str | None = setting(None, "SLURM account.", applies_when=conditions.SLURM)
    qos: str | None = setting(None, "SLURM quality of service.", applies_when=conditions.SLURM)
    constraint: str | None = setting(None, "SLURM node features.", applies_when=conditions.SLURM)
    after: int | None = setting(
        None, "Start only when the job with this id has finished without an error.", least=1, flags=Flag.ONE_START
    )
    mail: str | None = setting(
        None, "The address that SLURM sends mail to; null: no mail.", applies_when=conditions.SLURM
    )
    mail_on: str = setting(
        "END,FAIL,REQUEUE",
        "The events that SLURM sends mail about, as in sbatch's --mail-type.",
        applies_when=(conditions.SLURM, conditions.MAIL),
    )
    smoke_steps: int = setting(
        20, "Steps of a smoke test before its save, and again after its reload.", least=2, most=10**6
    )
    sbatch: dict[str, str] = setting(
        {},
        "Further options of sbatch, without their dashes. `true` gives a bare flag, and `false` leaves the option out.",
        applies_when=conditions.SLURM,
    )
    setup: list[str] = setting([], "Shell lines that run before the ranks start.", is_text=True)
    environment: dict[str, str] = setting({}, "Environment variables for the ranks. Their values are taken literally.")
    data: str | None = setting(
        None,
        "The images for runs that give no `data.path`.",
        is_path=True,
        takes_url=True,
        applies_when=conditions.SITE_DATA_IS_USED,
    )
    card: str = setting("H100", "For the plan: the GPU model, such as A100, H200, B200, L40S, A6000, RTX4090 or T4.")
    card_gib: float | None = setting(
        None, "For the plan: the GPU's memory; null: the usual size for that model.", above=0, most=10**6
    )
    share_of_peak: float | None = setting(
        None, "For the plan: the MFU that a step reaches; null: it is estimated.", least=0.0001, most=2
    )
    card_tflops: float | None = setting(
        None, "For the plan: the GPU's dense TFLOP/s in bf16, or in float32 if it has no bf16.", least=0.01, most=10**6
    )
    card_memory_gb_s: float | None = setting(
        None, "For the plan: the GPU's memory bandwidth in GB/s.", least=0.01, most=10**6
    )
    card_capability: float | None = setting(
        None,
        "For the plan: the GPU's compute capability, such as 8.9; null: 8.0 for an unknown model.",
        least=1,
        most=100,
    )
    link_gb_s: float | None = setting(
        None,
        "For the plan: GB/s one way between a node's GPUs; null: the usual NVLink or PCIe.",
        least=0.001,
        most=10**6,
    )
    network_gbit: float | None = setting(
        None,
        "For the plan: Gbit/s between nodes, for each GPU; null: what is usual for that model.",
        least=0.001,
        most=10**6,
    )
    benchmark: str | None = setting(None, "For the plan: the JSON of `make bench` from this site.", is_path=True)
    python: str | None = setting(
        None, "The Python interpreter on the nodes; null: the one that runs `launch`, or `python3` in a container."
    )
    srun_args: list[str] = setting([], "Further arguments of srun.", is_text=True)
    wrapper: list[str] = setting(
        [], "A command, with its arguments, that is put before each rank's Python.", is_text=True
    )
    container: str | None = setting(None, "The container image that each rank runs in.", is_path=True, takes_url=True)
    container_runtime: str | None = setting(
        None, "The program that runs the container.", choices=("apptainer", "singularity", "pyxis")
    )
    container_mounts: list[str] = setting(
        [],
        "Further mounts, as PATH or PATH:TARGET. The folders of the data, weights and run are always mounted.",
        is_text=True,
        applies_when=conditions.CONTAINER,
    )
    container_args: list[str] = setting(
        [], "Further options of `apptainer exec`, or of Pyxis.", is_text=True, applies_when=conditions.CONTAINER
    )
