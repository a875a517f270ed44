"""Times a runtime on requests of one shape, which it is told in advance."""

import itertools
import statistics
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch


class FixedShapes:
    """A subclass gives `forms(precision)` and `compile(form, loops, threads)`.

    A form is one way to convert the model; `forms` maps names to functions that convert it.
    `compile` gives a function from a request's arrays to the first output, for each loop.
    """

    def load(self, precision):
        """Keeps the fastest form that runs, saves its answers, and returns its name."""
        self.script, self.tensors = torch.jit.load("model.pt"), torch.load("requests.pt")
        self.requests = [[tensor.numpy() for tensor in request] for request in self.tensors]
        found = []
        for name, convert in self.forms(precision).items():
            try:
                self._form, self._callers = convert(), {}
                found.append((self.measure(1, 1, 1)[2], name, self._form))
            except Exception:
                traceback.print_exc()
        _, name, self._form = min(found)
        self._callers = {}
        [call] = self.compile(self._form, 1, 1)
        torch.save([torch.tensor(call(request)) for request in self.requests], "answers.pt")
        return name

    def measure(self, seconds, loops, threads):
        """Requests per second, then CPU time per request and median latency in milliseconds."""
        if (loops, threads) not in self._callers:
            self._callers[loops, threads] = self.compile(self._form, loops, threads)
            for call in self._callers[loops, threads]:
                call(self.requests[0])
        start, cpu = time.perf_counter(), time.process_time()

        def loop(call):
            times = [time.perf_counter()]
            for request in itertools.cycle(self.requests):
                call(request)
                times.append(time.perf_counter())
                if times[-1] - start >= seconds:
                    return [end - begin for begin, end in itertools.pairwise(times)]

        with ThreadPoolExecutor(loops) as pool:
            by_loop = list(pool.map(loop, self._callers[loops, threads]))
        latencies = list(itertools.chain(*by_loop))
        return (
            sum(len(each) / sum(each) for each in by_loop),
            (time.process_time() - cpu) / len(latencies) * 1e3,
            statistics.median(latencies) * 1e3,
        )
