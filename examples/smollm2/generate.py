"""Greedy decoding of SmolLM2 on three CPU ranks, with transformers' own tensor parallelism.

    unicomm run -n 3 examples/smollm2/generate.py            # checks the tokens against one process
    unicomm run -n 3 examples/smollm2/generate.py --compare  # and times Gloo too

It needs transformers and accelerate. torchrun starts it as well.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig
from transformers.utils import logging

import unicomm_torch.c10d  # noqa: F401 (registers the backend; torch 2.14 needs no import)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 3  # the model has 3 key-value heads


def load(**sharding):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **sharding)


def generate(model, prompt, count):
    """The new tokens, and the seconds that they took."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    return tokens[0, -count:].tolist(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--compare", action="store_true", help="time unicomm, and then Gloo")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each, for --compare")
    options = parser.parse_args()
    if min(options.tokens, options.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")

    store, rank, size = next(dist.rendezvous("env://"))
    if size != RANKS:
        parser.error(f"it needs {RANKS} ranks, not {size}")
    show = print if rank == 0 else lambda line: None
    logging.disable_progress_bar()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    if rank == 0:
        expected, _ = generate(load(), prompt, options.tokens)
        show(f"one process: {expected}\n{tokenizer.decode(expected)!r}")

    seconds = {}
    for backend in ("unicomm", "gloo") if options.compare else ("unicomm",):
        # transformers shards over the default group, so each backend takes a turn as that.
        own = dist.PrefixStore(backend, store)
        dist.init_process_group(backend, store=own, rank=rank, world_size=size)
        model = load(distributed_config=DistributedConfig(tp_plan="auto", tp_size=size))
        tokens, _ = generate(model, prompt, options.tokens)
        show(f"{backend}: {tokens}")
        dist.all_gather_object(everyone := [None] * size, tokens)
        if rank == 0 and everyone != [expected] * size:
            raise SystemExit(f"The ranks' tokens on {backend} differ: {everyone}")
        if options.compare:
            runs = [generate(model, prompt, options.tokens)[1] for _ in range(options.rounds)]
            seconds[backend] = statistics.median(runs)
        dist.barrier()
        dist.destroy_process_group()

    show("The tokens match.")
    if options.compare:
        ours, gloo = seconds["unicomm"], seconds["gloo"]
        show(f"unicomm {ours:.2f} s, Gloo {gloo:.2f} s: {gloo / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
