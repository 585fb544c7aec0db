"""The settings of a site: what `launch` asks SLURM for, and what `plan` assumes."""

from dataclasses import dataclass

from dinotrain.config.fields import setting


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
    after: int | None = setting(None, "Start only when the job with this id has finished without an error.", least=1)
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
    card: str = setting("H100", "For the plan: the kind of GPU.", choices=("A100", "H100", "H200"))
    card_gib: float = setting(80.0, "For the plan: its memory.", above=0, most=10**6)
    share_of_peak: float = setting(
        0.35, "For the plan: the share of the card's bf16 peak that a step reaches.", least=0.0001, most=2
    )


def is_cluster_word(word: str) -> bool:
    return word.lstrip("+").startswith(("cluster=", "cluster."))
