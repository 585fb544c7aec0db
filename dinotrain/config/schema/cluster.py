"""The settings of a site: what `launch` asks SLURM for, and what `plan` assumes."""

from dataclasses import dataclass

from dinotrain.config.fields import Flag, setting


@dataclass
class ClusterConfig:
    launcher: str = setting("slurm", "SLURM, or processes on this machine.", choices=("slurm", "local"))
    nodes: int = setting(1, "Number of nodes.", least=1, most=16_384)
    gpus_per_node: int | None = setting(
        8, "GPUs to ask for on each node; null: those of this machine.", least=0, most=256
    )
    ranks_per_node: int | None = setting(
        None, "Processes on each node; null: one for each GPU that the batch can use.", least=1, most=1024
    )
    cpus_per_rank: int = setting(10, "CPU cores for each process and its loader workers.", least=1, most=4096)
    memory_gib: int | None = setting(
        None, "Memory of each node; 0: all of it; null: the site's default.", least=0, most=10**6
    )
    hours: float = setting(24.0, "Time limit of one job, after which it is requeued.", above=0, most=10**5)
    signal_delay_s: int = setting(
        300, "How long before the limit the job is told to stop; two steps and a save must fit.", least=1, most=65535
    )
    max_crashes: int = setting(3, "Requeues after a crashed or hung rank, without a new checkpoint between.", least=0)
    partition: str | None = setting(None, "SLURM partition.")
    account: str | None = setting(None, "SLURM account.")
    qos: str | None = setting(None, "SLURM quality of service.")
    constraint: str | None = setting(None, "SLURM node features.")
    after: int | None = setting(
        None, "Start only when the job with this id has finished without an error.", least=1, flags=Flag.ONE_START
    )
    mail: str | None = setting(None, "The address that SLURM writes to; null sends no mail.")
    mail_on: str = setting("END,FAIL,REQUEUE", "The events that it writes about, as sbatch's --mail-type.")
    smoke_steps: int = setting(
        20, "Steps of a smoke test before its save, and again after its reload.", least=2, most=10**6
    )
    sbatch: dict[str, str] = setting(
        {}, "Further options of sbatch, without their dashes; true for a bare flag, false for none."
    )
    setup: list[str] = setting([], "Shell lines that run before the ranks start.", is_text=True)
    environment: dict[str, str] = setting({}, "Variables for the ranks, taken letter for letter.")
    data: str | None = setting(None, "The site's images, for runs that name none.", is_path=True, takes_url=True)
    card: str = setting("H100", "For the plan: the GPU, such as A100, H200, B200, L40S, A6000, RTX4090 or T4.")
    card_gib: float | None = setting(None, "For the plan: its memory; null: the usual one.", above=0, most=10**6)
    share_of_peak: float | None = setting(
        None, "For the plan: the MFU that a step reaches; null: it is modelled.", least=0.0001, most=2
    )
    card_tflops: float | None = setting(
        None, "For the plan: its dense TFLOP/s in bf16, or in float32 if it has no bf16.", least=0.01, most=10**6
    )
    card_memory_gb_s: float | None = setting(None, "For the plan: its memory's GB/s.", least=0.01, most=10**6)
    card_capability: float | None = setting(
        None, "For the plan: its compute capability, such as 8.9; null: 8.0 if it is unknown.", least=1, most=100
    )
    link_gb_s: float | None = setting(
        None,
        "For the plan: GB/s one way between a node's GPUs; null: the usual NVLink or PCIe.",
        least=0.001,
        most=10**6,
    )
    network_gbit: float | None = setting(
        None, "For the plan: Gbit/s between nodes, for each GPU; null: what is usual for it.", least=0.001, most=10**6
    )
    benchmark: str | None = setting(None, "For the plan: the JSON of `make bench` from this site.", is_path=True)
    python: str | None = setting(None, "The nodes' interpreter; null: this one, or `python3` in a container.")
    srun_args: list[str] = setting([], "Further arguments of srun.", is_text=True)
    wrapper: list[str] = setting([], "A command with its arguments, which runs each rank's Python.", is_text=True)
    container: str | None = setting(None, "The image that each rank runs in.", is_path=True, takes_url=True)
    container_runtime: str | None = setting(None, "What runs it.", choices=("apptainer", "singularity", "pyxis"))
    container_mounts: list[str] = setting(
        [], "PATH or PATH:TARGET, beside the folders of the data, weights and run.", is_text=True
    )
    container_args: list[str] = setting([], "Further options of `apptainer exec`, or of Pyxis.", is_text=True)


def is_cluster_word(word: str) -> bool:
    return word.lstrip("+").startswith(("cluster=", "cluster."))
