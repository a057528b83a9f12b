"""The processes of a run: a single one, several spawned here, or those started by torchrun or SLURM."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, multiprocessing
from tqdm import tqdm

from gender_torch.errors import InputError, OverwriteError
from gender_torch.logs import configure_logging
from gender_torch.training.config import LightningConfig


class ProcessGroup:
    """Connects the processes of `config`. Every rank must call the collective methods in the same order.

    The connection precedes `Trainer.fit`, so that each rank extracts only its shard of the features.
    """

    def __init__(self, config: LightningConfig) -> None:
        self.lightning_arguments = build_lightning_arguments(config)
        self._fabric = build_fabric(config)
        self._fabric.launch()
        self.device, self.rank, self.size = self._fabric.device, self._fabric.global_rank, self._fabric.world_size

    @property
    def is_primary(self) -> bool:
        """Whether this process writes the run's files and messages."""
        return self.rank == 0

    def get_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's elements of `items`. Each belongs to exactly one rank."""
        return items[self.rank :: self.size]

    def gather_lists[T](self, items: list[T]) -> list[T]:
        """Return the concatenation of every rank's `items`, in rank order, on every rank."""
        if self.size == 1:
            return items
        shards: list[Any] = [None] * self.size
        dist.all_gather_object(shards, items)
        return [item for shard in shards for item in shard]

    def run_on_primary[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the primary rank only, and return its result on every rank."""
        return self.gather_lists([function()] if self.is_primary else [])[0]

    def reduce_sum(self, value: Tensor) -> Tensor:
        """Replace `value`, of any shape, by its sum over ranks, and return it."""
        if self.size > 1:
            dist.all_reduce(value)
        return value


def build_lightning_arguments(config: LightningConfig) -> dict[str, Any]:
    """Return the arguments of `Fabric` and `Trainer` for `config`."""
    # Lightning's own `auto` would select Apple's MPS, which lacks the float64 that training uses.
    default_accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    return config.to_dict() | ({"accelerator": default_accelerator} if config.accelerator == "auto" else {})


def build_fabric(config: LightningConfig) -> Fabric:
    """Validate `config` against this machine and its launcher, and return a `Fabric` that is not yet connected."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")  # they concern data loaders and loggers, which are unused
    max_process_count = max(2, os.cpu_count() or 1, torch.cuda.device_count())
    if str(config.devices).strip().isdigit() and int(config.devices) > max_process_count:
        raise InputError(f"trainer.devices={config.devices}: this machine can run at most {max_process_count}")
    try:
        fabric = Fabric(**build_lightning_arguments(config))
        if isinstance(strategy := fabric.strategy, DDPStrategy) and strategy.cluster_environment:
            strategy.cluster_environment.validate_settings(strategy.num_processes, strategy.num_nodes)
    except (RuntimeError, ValueError, TypeError, MisconfigurationException) as error:
        raise InputError(f"trainer: {error}") from error
    return fabric


def connect_waiting_ranks(config: LightningConfig) -> None:
    """Connect to the ranks of an external launcher before failing, so that they fail too instead of timing out."""
    strategy = build_fabric(config).strategy
    cluster = strategy.cluster_environment if isinstance(strategy, DDPStrategy) else None
    if cluster is not None and cluster.creates_processes_externally:
        ProcessGroup(config)


def launch_ranks(config: LightningConfig, function: Callable[[], None]) -> None:
    """Call `function` on each rank of this machine. If one fails, terminate the others and raise its exception.

    Lightning's own launcher re-executes the command line, which in a sweep or in Python does not describe this run.
    """
    strategy = build_fabric(config).strategy
    cluster = strategy.cluster_environment if isinstance(strategy, DDPStrategy) else None
    if cluster is None or cluster.creates_processes_externally:
        function()
        return
    process_count = strategy.num_processes  # type: ignore[attr-defined]
    errors = multiprocessing.get_context("spawn").SimpleQueue()
    environment = {"MASTER_ADDR": cluster.main_address, "MASTER_PORT": str(cluster.main_port)}
    thread_count = max(1, torch.get_num_threads() // process_count)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    arguments = (environment, thread_count, function, errors)
    ranks = multiprocessing.spawn(_run_spawned_rank, arguments, process_count, join=False)
    try:
        while not ranks.join():
            pass
    except (multiprocessing.ProcessExitedException, multiprocessing.ProcessRaisedException) as error:
        if not errors.empty():
            raise errors.get() from None
        if isinstance(error, multiprocessing.ProcessExitedException):
            raise ChildProcessError(f"{error}; resume the run with resume=DIRECTORY") from None
        raise
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()


def _run_spawned_rank(
    rank: int, environment: dict[str, str], thread_count: int, function: Callable[[], None], errors: SimpleQueue
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # also sent when the parent dies, and must end a blocked rank
    os.environ.update(environment, LOCAL_RANK=str(rank))
    torch.set_num_threads(thread_count)
    configure_logging()
    tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which a killed rank would leak
    try:
        function()
    except (InputError, OverwriteError, OSError) as error:
        errors.put(InputError(str(error)) if isinstance(error, InputError) else error)  # subclasses may not unpickle
        raise
