"""Seconds to the first token of each of ten replies in a chat, with the cache kept and without.

python benchmarks/serving_turns.py MODEL [--cpu-time]
"""

import argparse
import time

from saliq.cli.chat_history import ChatHistory
from saliq.core.devices import resolve_device
from saliq.engine.core import Engine, run_request, usable_context
from saliq.engine.sampling import SamplingParams
from saliq.runtime.loading import SavedModel

TOPICS = ("rivers", "bread", "chess", "glass", "bees", "maps", "salt", "tea", "rain", "ink")


def first_token(engine, request, clock, start):
    """The seconds since `start`, and the rest of the reply."""
    reply = run_request(engine, request)
    first = next(reply)
    return clock() - start, first, reply


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--cpu-time", action="store_true", help="For one thread of a busy CPU.")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    saved = SavedModel(options.model)
    conversation = ChatHistory(
        saved, SamplingParams(options.tokens, 0), usable_context(saved.config)
    )
    engine = Engine(saved.load(None, resolve_device(None)), conversation.prompter.tokenizer)
    # The first turn must not be flattered by what happens only once.
    list(run_request(engine, conversation.ask("Hello").request))
    for number, topic in enumerate(TOPICS, 1):
        start = clock()
        turn = conversation.ask(f"Now tell me all that you know about the history of {topic}.")
        seconds, first, rest = first_token(engine, turn.request, clock, start)
        conversation.record(turn, "".join(output.text for output in (first, *rest)))
        length, reused = len(turn.request.prompt), turn.request.reused
        print(f"turn {number:2}: read {length - reused} of {length} tokens in {seconds:.3f} s")
    engine = Engine(engine.runner.model, conversation.prompter.tokenizer)
    seconds, *_ = first_token(engine, turn.request, clock, clock())
    print(f"the last turn without its cache: {seconds:.3f} s")


if __name__ == "__main__":
    main()
