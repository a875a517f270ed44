"""grpcio_server.py FILE PORT METRICS_PORT WORKERS BATCH: a minimal server with batching."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import prometheus_client
import uvloop
from runner import Runner

LATENCY = prometheus_client.Histogram("request_seconds", "Time to answer a request")


class Service:
    def __init__(self, file, workers, batch):
        self._file, self._batch = file, batch
        self._runner = Runner(file)
        self._queue = asyncio.Queue()
        # A lone worker is faster on the event loop itself.
        self._pool = ThreadPoolExecutor(workers) if workers > 1 else None
        self._workers = [asyncio.create_task(self._work()) for _ in range(workers)]

    async def predict(self, request, _):
        start = time.perf_counter()
        if self._batch == 1:
            [answer] = await self._run([request])
        else:
            future = asyncio.get_running_loop().create_future()
            self._queue.put_nowait((request, future))
            answer = await future
        LATENCY.observe(time.perf_counter() - start)
        return answer

    async def reload(self, *_):
        self._runner = await asyncio.to_thread(Runner, self._file)
        return b""

    async def _run(self, requests):
        if self._pool is None:
            return self._runner.run_packed(requests)
        return await asyncio.wrap_future(self._pool.submit(self._runner.run_packed, requests))

    async def _work(self):
        while True:
            waiting = [await self._queue.get()]
            while len(waiting) < self._batch and not self._queue.empty():
                waiting.append(self._queue.get_nowait())
            requests, futures = zip(*waiting, strict=True)
            for future, answer in zip(futures, await self._run(requests), strict=True):
                if not future.cancelled():
                    future.set_result(answer)


async def serve(file, port, metrics_port, workers, batch):
    service = Service(file, workers, batch)
    methods = {
        "Predict": grpc.unary_unary_rpc_method_handler(service.predict),
        "Reload": grpc.unary_unary_rpc_method_handler(service.reload),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("Peer", methods)],
        options=[("grpc.max_receive_message_length", -1)],
    )
    server.add_insecure_port(f"127.0.0.1:{port}")
    prometheus_client.start_http_server(metrics_port, "127.0.0.1")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], *map(int, sys.argv[2:])))
