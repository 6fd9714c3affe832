"""Processes that have imported torch and kernels, but nothing of ours. Forking saves seconds."""

import gc
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch.fx.experimental.symbolic_shapes", "kernels", "pytest"])


def _child(code, environment, sender):
    gc.set_threshold(50_000)  # With torch loaded, a full collection is slow.
    os.environ.clear()
    os.environ.update({name: value for name, value in environment.items() if value is not None})
    try:
        exec(code, {})
    except BaseException:
        sender.send(traceback.format_exc())
    else:
        sender.send(None)
    os._exit(0)  # At shutdown torch can abort, if autograd's device thread is still tidying up.


def run(code, ranks, environment):
    """A variable set to None is removed. SHARED names a directory that all the ranks see."""
    processes, waiting = [], []
    with tempfile.TemporaryDirectory() as shared:
        try:
            for rank in range(ranks):
                receiver, sender = _context.Pipe(duplex=False)
                own = {"RANK": str(rank), "SHARED": shared}
                processes.append(
                    _context.Process(target=_child, args=(code, environment | own, sender))
                )
                processes[-1].start()
                sender.close()  # So that a crash ends the wait, with EOFError.
                waiting.append(receiver)
            while waiting:
                ready = wait(waiting, timeout=400)
                assert ready, "timed out"
                waiting.remove(ready[0])
                failure = ready[0].recv()
                assert failure is None, failure
        finally:
            for process in processes:
                process.kill()
