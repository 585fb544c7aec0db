"""torchrun, made to pass on every stop signal, and to obey TORCH_ELASTIC_SHUTDOWN_TIMEOUT on torch 2.11, which kills
ranks 30 s after Ctrl-C."""

import os
import signal

from torch.distributed.elastic.multiprocessing.api import PContext
from torch.distributed.run import main

from dinotrain.utils.signals import heeded_signals

_close = PContext.close


def _close_patiently(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
    if death_sig:  # otherwise a rank has failed, and the others cannot save
        timeout = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", timeout))
    _close(self, death_sig, timeout)


if __name__ == "__main__":
    PContext.close = _close_patiently  # type: ignore[method-assign]
    os.environ.setdefault("PET_SIGNALS_TO_HANDLE", ",".join(number.name for number in heeded_signals()))
    main()
