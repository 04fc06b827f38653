"""A torch job that trains a model, and hands its weights to a Paddle job after every round.

Start the two apart, in either order:

    unicomm run -n 2 trainer.py --servers 2
    python -m paddle.distributed.launch --nproc_per_node 2 server.py

On several hosts, give both the same `--address tcp://HOST:PORT`, where HOST runs trainer 0.
"""

import argparse

import torch

import unicomm as uc

FEATURES, ROUNDS, STEPS_A_ROUND = 8, 3, 20


def train(model: torch.nn.Linear, trainers: uc.Group) -> None:
    """Data parallel: each rank has its own samples of the function `x.sum() + 1`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(STEPS_A_ROUND):
        x = torch.randn(64, FEATURES)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True) + 1).backward()
        for parameter in model.parameters():
            uc.all_reduce(parameter.grad, op="avg", out=parameter.grad, group=trainers)
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a model for server.py.")
    parser.add_argument("--address", default="local://weights")
    parser.add_argument("--servers", type=int, default=1, help="the number of the server's ranks")
    options = parser.parse_args()

    trainers = uc.init()
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 1)
    torch.manual_seed(1 + trainers.rank)
    # Trainer 0 is rank 0 of the link, and the servers follow it.
    link = uc.connect(options.address, 0, 1 + options.servers) if trainers.rank == 0 else None

    for version in range(ROUNDS):
        train(model, trainers)
        if link:
            uc.broadcast(model.weight.detach().T, group=link)  # Paddle's layout is [in, out]
            uc.broadcast(model.bias.detach(), group=link)
            answer = model(torch.ones(FEATURES)).item()
            print(f"trainer: version {version} answers {answer:.6f}", flush=True)


if __name__ == "__main__":
    main()
