"""Starts one process a rank, as a cluster's launcher does, from a server that has imported all."""

import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_only

from lightning_rl.cli import main

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["lightning_rl.cli.trainer_cli", "torch._dynamo", "tests.helpers"])


def command(*arguments):
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    nodes = int(os.environ.get("WORLD_SIZE", 1)) // ranks
    placed = [f"--trainer.devices={ranks}", f"--trainer.num_nodes={nodes}"]
    main([*arguments, *(placed if "WORLD_SIZE" in os.environ else [])])


class Job:
    """Runs `work(*arguments)` on each rank. With `folders`, each is a node that works in one."""

    def __init__(self, ranks, *arguments, work=command, folders=None, variables=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
        self._output, writer = _SERVER.Pipe(duplex=False)  # A full disk would cut a file short.
        self.ranks = []
        for rank in range(ranks):
            node, local = (rank, 0) if folders else (0, rank)
            places = {"RANK": rank, "LOCAL_RANK": local, "NODE_RANK": node, "WORLD_SIZE": ranks}
            places |= {"LOCAL_WORLD_SIZE": 1 if folders else ranks, **meeting}
            told = {**os.environ, **(places if ranks > 1 else {}), **(variables or {})}
            folder = Path(folders[rank] if folders else "").absolute()
            parts = (work, arguments, rank, folder, told, writer)
            self.ranks.append(_SERVER.Process(target=_be_rank, args=parts))
            self.ranks[-1].start()
        writer.close()

    def wait_for(self, path):
        while not Path(path).exists():
            assert self.ranks[0].is_alive() or Path(path).exists(), self.finish()[1]
            time.sleep(0.005)
        return self

    def finish(self):
        """The exit statuses, and all that was printed."""
        printed = b""
        while self._output.poll(300) and (more := os.read(self._output.fileno(), 1 << 16)):
            printed += more
        for process in self.ranks:
            process.join(10)
        statuses = [process.exitcode for process in self.ranks]
        for process in self.ranks:
            process.kill()
        assert None not in statuses, f"A rank hangs. {printed.decode()}"
        return statuses, printed.decode()

    def output(self, status=0):
        statuses, printed = self.finish()
        assert set(statuses) == {status}, (statuses, printed)
        return printed


def _be_rank(work, arguments, rank, folder, variables, output):
    os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1) for number in (1, 2))
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    rank_zero_only.rank = rank
    work(*arguments)
