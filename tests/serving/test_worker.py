import asyncio
from collections import Counter
from types import SimpleNamespace

from saliq.engine.request import Request, TokenOutput
from saliq.engine.sampling import SamplingParams
from saliq.serving import worker
from saliq.serving.metrics import Metrics

REPLIES, STEPS, STEP_SECONDS = 16, 50, 0.0026


def test_replies_that_begin_together_are_written_to_in_turn(monkeypatch):
    requests = [Request([1], SamplingParams(), 100) for _ in range(REPLIES)]
    clock = SimpleNamespace(now=1.0, steps=0)
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def step():
        clock.now, clock.steps = clock.now + STEP_SECONDS, clock.steps + 1
        return [(request, TokenOutput(clock.steps, "a", None, None)) for request in requests]

    engine = SimpleNamespace(
        step=step,
        add=lambda _: None,
        is_idle=False,
        scheduler=SimpleNamespace(running=requests),
    )
    thread, bursts = worker.EngineThread(engine, Metrics()), []
    monkeypatch.setattr(worker, "_post", bursts.append)

    async def serve():
        with thread.writing(requests):
            thread.run(lambda: clock.steps < STEPS)
            await asyncio.sleep(0)

    asyncio.run(serve())
    written = [Counter(index for _, (index, _) in burst) for burst in bursts]
    assert len(written[0]) == REPLIES
    assert max(map(len, written[1:])) <= REPLIES // 4
    assert min(sum(written, Counter()).values()) >= STEPS - 8
