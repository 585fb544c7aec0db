"""Runs several commands in one torchrun job: python -m tests.support.eval_script JSON"""

import json
import sys

import torch.distributed as dist

from dinotrain.cli.entry import main

if __name__ == "__main__":
    dist.init_process_group("gloo")
    destroy_process_group = dist.destroy_process_group
    dist.init_process_group = dist.destroy_process_group = lambda *arguments, **keywords: None  # one rendezvous for all
    status = max(main(command) for command in json.loads(sys.argv[1]))
    dist.barrier()
    destroy_process_group()  # A thread of gloo that outlives the interpreter can abort the process.
    sys.exit(status)
