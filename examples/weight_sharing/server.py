"""A Paddle job that serves each version of the weights that trainer.py sends it."""

import argparse

import paddle

import unicomm as uc

FEATURES, ROUNDS = 8, 3


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves the model of trainer.py.")
    parser.add_argument("--address", default="local://weights")
    options = parser.parse_args()

    servers = uc.init()  # this job's own ranks, which `connect` leaves alone
    model = paddle.nn.Linear(FEATURES, 1)
    with uc.connect(options.address, 1 + servers.rank, 1 + servers.size) as link:
        for version in range(ROUNDS):
            for parameter in (model.weight, model.bias):
                parameter.set_value(uc.broadcast(parameter.detach(), src=0, group=link))
            with paddle.no_grad():
                answers = uc.all_gather(model(paddle.ones([FEATURES])), group=servers)
            if servers.rank == 0:
                listed = " ".join(f"{answer:.6f}" for answer in answers.tolist())
                print(f"servers: version {version} answers {listed}", flush=True)


if __name__ == "__main__":
    main()
