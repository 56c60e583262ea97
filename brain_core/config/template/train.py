"""Fit a small network to a noisy curve. Put your own data, model and loss in their place.

python train.py hparams.yaml --debug
python train.py hparams.yaml --lr 0.003 --output_folder results/slow
python train.py hparams.yaml --test_only
python train.py hparams.yaml --help
"""

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from brain_core import Brain, Stage, start_experiment


class Regressor(Brain):
    def compute_forward(self, batch: list[Tensor], stage: Stage) -> Tensor:
        inputs, _ = batch
        predictions: Tensor = self.modules["model"](inputs)
        return predictions

    def compute_objectives(self, predictions: Tensor, batch: list[Tensor], stage: Stage) -> Tensor:
        _, targets = batch
        return torch.nn.functional.mse_loss(predictions, targets)


def make_dataset(size: int, noise: float) -> TensorDataset:
    inputs = torch.rand(size, 1) * 6 - 3
    return TensorDataset(inputs, torch.sin(inputs) + noise * torch.randn(size, 1))


def main() -> None:
    hparams = start_experiment()
    train_set, valid_set, test_set = (make_dataset(size, hparams["noise"]) for size in (2048, 256, 256))
    loader = {"batch_size": hparams["batch_size"]}

    brain = Regressor(hparams["modules"], hparams["opt_class"], hparams, checkpointer=hparams["checkpointer"])
    brain.fit(
        hparams["epoch_counter"],
        train_set,
        valid_set,
        train_loader_kwargs={**loader, "shuffle": True},
        valid_loader_kwargs=loader,
    )
    loss = brain.evaluate(test_set, min_key="loss", test_loader_kwargs=loader)
    print(f"Test loss: {loss:.4f}")


if __name__ == "__main__":
    main()
