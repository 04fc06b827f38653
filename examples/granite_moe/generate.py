"""Greedy decoding of Granite's mixture of experts, with its 32 experts divided among CPU ranks.

    unicomm run -n 2 examples/granite_moe/generate.py            # checks against one process
    unicomm run -n 2 examples/granite_moe/generate.py --compare  # and times transformers' own

It needs transformers and accelerate, and downloads 2.7 GB. torchrun starts it as well.
"""

import argparse
import statistics
import time

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig
from transformers.utils import logging

import unicomm_torch.c10d
import unicomm_torch.transformers  # noqa: F401 (they register the backend and the experts' way)

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
#: By torch.distributed's backend: how tokens reach the experts. "auto" is transformers' own way.
EXPERTS = {"unicomm": "unicomm", "gloo": "auto"}


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="in bfloat16, the order of a sum can change a token",
    )
    parser.add_argument("--attention", action="store_true", help="divide it too, and the head")
    parser.add_argument("--compare", action="store_true", help="time unicomm, and then Gloo")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each, for --compare")
    options = parser.parse_args()
    if options.tokens < 2 or options.rounds < 1:
        parser.error("--tokens must be at least 2, and --rounds at least 1")
    return options


def main():
    options = parse()
    store, rank, size = next(dist.rendezvous("env://"))
    show = print if rank == 0 else lambda line: None
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def load(**sharding):
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=options.dtype, **sharding)

    def generate(model):
        """The new tokens, and the seconds for each after the first, which reads the prompt."""
        count, stamps = options.tokens, []

        def stamp(ids, scores):
            stamps.append(time.perf_counter())
            return scores

        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        ids = model.generate(**prompt, **lengths, do_sample=False, logits_processor=[stamp])
        return ids[0, -count:].tolist(), (stamps[-1] - stamps[0]) / (count - 1)

    if rank == 0:
        expected, _ = generate(load())
        text = tokenizer.decode(expected, clean_up_tokenization_spaces=False)
        show(f"one process: {expected}\n{text!r}")

    seconds = {}
    for backend in EXPERTS if options.compare else ["unicomm"]:
        # transformers shards over the default group, so each backend takes a turn as that.
        own = dist.PrefixStore(backend, store)
        dist.init_process_group(backend, store=own, rank=rank, world_size=size)
        config = DistributedConfig(
            tp_size=size,  # the ranks share one batch
            tp_plan="auto" if options.attention else {},
            ep_size=size,
            ep_implementation=EXPERTS[backend],
        )
        model = load(distributed_config=config)
        tokens, _ = generate(model)
        show(f"{backend}: {tokens}")
        dist.all_gather_object(everyone := [None] * size, tokens)
        if rank == 0 and everyone != [expected] * size:
            raise SystemExit(f"The ranks' tokens on {backend} differ: {everyone}")
        if options.compare:
            seconds[backend] = statistics.median(generate(model)[1] for _ in range(options.rounds))
        del model
        dist.barrier()
        dist.destroy_process_group()

    show("The tokens match.")
    if options.compare:
        ours, gloo = 1000 * seconds["unicomm"], 1000 * seconds["gloo"]
        show(f"unicomm {ours:.0f} ms a token, Gloo {gloo:.0f} ms: {gloo / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
