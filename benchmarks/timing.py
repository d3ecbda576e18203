"""Timing frameworks in turns. Each has a process of its own, which is stopped while another runs: idle pools spin."""

import contextlib
import functools
import multiprocessing
import os
import signal
import statistics
import time

import numpy as np

from benchmarks import frameworks

TURN_SECONDS = 0.025
ROUNDS = 30  # many short turns, since a shared host's speed changes from one second to the next
SLOW, SLOW_EVERY = 0.1, 6  # what takes so many seconds for a call has only every sixth turn
QUIT, QUIT_SECONDS = "quit", 10
ANSWER_TOLERANCE = 1e-3  # of the answers' range; for training, the answers are the first four losses


def take_turn(function, batches):
    """The times of single calls, for one turn, after as long again to warm the caches and wake the threads."""
    times = []
    for _ in range(2):
        times.clear()
        deadline = time.perf_counter() + TURN_SECONDS
        while time.perf_counter() < deadline or len(times) < 2:
            batch = batches[len(times) % len(batches)]
            start = time.perf_counter()
            function(*batch)
            times.append(time.perf_counter() - start)
    return times


def in_turns(turns):
    """The median seconds of a call by name and round, given functions that each take a turn."""
    times = {name: {} for name in turns}
    for number in range(ROUNDS):
        for name, turn in turns.items():
            if number % SLOW_EVERY == 0 or min(times[name].values()) < SLOW:
                times[name][number] = statistics.median(turn())
    return times


def medians(times):
    """The median of each name's turns."""
    return {name: statistics.median(rounds.values()) for name, rounds in times.items()}


def excess(times, over):
    """How much longer one takes than another, turn by turn: a host with two speeds can put their medians far apart."""
    return statistics.median(times[number] / over[number] for number in times.keys() & over.keys()) - 1


def cpu_ticks():
    """The time of all CPUs so far: what a virtual machine's host gave to others, and the total."""
    with open("/proc/stat", encoding="ascii") as stat:
        *own, stolen = map(int, stat.readline().split()[1:9])
    return np.array([stolen, sum(own) + stolen])


def _serve(connection, framework, threads, folder):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # the only way to tell JAX
    function = batches = None
    for workload in iter(connection.recv, QUIT):
        if workload:
            function, batches = frameworks.prepare(framework, workload, threads, folder), workload.batches()
            connection.send(np.stack([np.array(function(*batch)) for batch in batches]))
        else:
            connection.send(take_turn(function, batches))


def _dismiss(process, connection):
    """Let a process clean up after itself, if it still can."""
    if process.is_alive():
        os.kill(process.pid, signal.SIGCONT)
        with contextlib.suppress(ConnectionError):
            connection.send(QUIT)
        process.join(QUIT_SECONDS)
        process.kill()


class Contest(contextlib.ExitStack):
    """The frameworks' processes for one number of threads."""

    def __init__(self, threads, folder):
        super().__init__()
        self.threads, self.folder, self.processes = threads, folder, {}

    def _ask(self, framework, message):
        if framework not in self.processes:
            spawn = multiprocessing.get_context("spawn")
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=_serve, args=(theirs, framework, self.threads, self.folder))
            process.start()
            theirs.close()
            self.callback(_dismiss, process, ours)
            self.processes[framework] = process, ours
        process, connection = self.processes[framework]
        os.kill(process.pid, signal.SIGCONT)
        connection.send(message)
        reply = connection.recv()
        os.kill(process.pid, signal.SIGSTOP)
        return reply

    def answers(self, workload, names):
        """Have each framework take up a workload, and give its answers."""
        if not workload.loss:
            frameworks.onnx_file(workload, self.folder)  # here, so that PyTorch stays out of the other processes
        return {name: self._ask(name, workload) for name in names}

    def turns(self, names):
        """Each framework's seconds for a call of its workload, turn by turn."""
        return in_turns({name: functools.partial(self._ask, name, None) for name in names})

    def run(self, workload, names):
        """The turns of frameworks that must all give the first one's answers."""
        answers = self.answers(workload, names)
        expected = answers[names[0]]
        for name, answer in answers.items():
            error = np.abs(answer - expected).max() / np.abs(expected).max()
            assert error < ANSWER_TOLERANCE, f"{workload.name}: {name} differs from {names[0]} by {error:.1e}"
        return self.turns(names)
