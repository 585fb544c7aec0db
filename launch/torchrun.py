"""torchrun with two changes, so that the ranks can save before they stop.

It passes every stop signal on to the ranks. It also obeys TORCH_ELASTIC_SHUTDOWN_TIMEOUT on torch 2.11, which would
otherwise kill the ranks 30 s after a Ctrl-C.
"""

import os
import signal

from torch.distributed.elastic.multiprocessing.api import PContext
from torch.distributed.run import main

from dinotrain.utils.signals import handled_signals

_original_close = PContext.close


def _close_with_long_timeout(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
    if death_sig:  # without a signal, a rank has failed, and the other ranks cannot save anyway
        timeout = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", timeout))
    _original_close(self, death_sig, timeout)


if __name__ == "__main__":
    PContext.close = _close_with_long_timeout  # type: ignore[method-assign]
    os.environ.setdefault("PET_SIGNALS_TO_HANDLE", ",".join(number.name for number in handled_signals()))
    main()
