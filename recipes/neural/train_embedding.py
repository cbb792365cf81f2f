"""Train or fine-tune the embedding model, on CUDA if it is available and otherwise on the CPU.

    python recipes/neural/train_embedding.py speech.npz --out embedding.npz

`prepare_embedding.py` writes the input. The same command resumes from the checkpoint beside
the output.
"""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from embedding_batches import BatchSampler
from embedding_channels import simulate_channels
from embedding_data import SAMPLE_RATE, TrainingSet
from embedding_model import (
    EMBEDDING_SIZE,
    LAYERS,
    EmbeddingModel,
    LogMelFrontend,
    build_mel_filters,
)
from torch import Tensor, nn
from torch.nn import functional

CROP_SECONDS = (0.8, 1.2, 1.6, 2.0, 2.0, 3.2)
MARGIN_PER_SECOND, MAX_MARGIN = 0.1, 0.22
AUGMENTED_FRACTION = 0.7  # The other crops stay as they were recorded.
CHECKPOINT_INTERVAL = 500


class MarginSoftmax(nn.Module):
    """The additive-margin softmax loss (Wang and others, 2018)."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.centers = nn.Parameter(0.1 * torch.randn(class_count, EMBEDDING_SIZE))

    def forward(self, embeddings: Tensor, classes: Tensor, scale: float, margin: float) -> Tensor:
        """Return the mean loss of (n, EMBEDDING_SIZE) embeddings with (n,) classes."""
        logits = scale * functional.normalize(embeddings) @ functional.normalize(self.centers).T
        penalties = torch.full_like(logits[:, :1], -scale * margin)
        logits = logits.scatter_add(1, classes[:, None], penalties)
        return functional.cross_entropy(logits, classes)


def mask_frequencies(features: Tensor) -> Tensor:
    """Set up to 8 adjacent filters to their mean, in half of the (n, n_frames, n_filters) crops."""
    crop_count, _, filter_count = features.shape
    starts = torch.randint(filter_count, (crop_count, 1, 1), device=features.device)
    widths = torch.randint(-8, 9, (crop_count, 1, 1), device=features.device)
    offsets = torch.arange(filter_count, device=features.device) - starts
    return torch.where((offsets >= 0) & (offsets < widths), features.mean(1, True), features)


def build_optimizers(model: EmbeddingModel, loss: MarginSoftmax) -> list[torch.optim.Optimizer]:
    """Use Muon for the hidden weight matrices, and AdamW for the other parameters."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": vectors, "weight_decay": 0}, {"params": [loss.centers]}]
    return [
        torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, weight_decay=0.05, fused=True),
    ]


def train_embedding(
    speech: Annotated[Path, typer.Argument(help="The output of prepare_embedding.py.")],
    out: Annotated[Path, typer.Option(help="The .npz file of weights to write.")],
    steps: int = 6000,
    batch_size: int = 96,
    learning_rate: float = 0.004,
    speeds: Annotated[str, typer.Option(help="Speed factors, in multiples of 0.025.")] = "1",
    pitch_fraction: float = 0.15,
    mean_weight: Annotated[
        float, typer.Option(help="The fraction of the mean log spectrum to subtract.")
    ] = 1.0,
    initial_weights: Annotated[Path | None, typer.Option(help="Weights to fine-tune.")] = None,
    seed: int = 0,
) -> None:
    """Train the embedding model."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(seed)
    training_set = TrainingSet.load(speech)
    sounds = torch.from_numpy(training_set.sounds).to(device)
    speed_factors = tuple(float(speed) for speed in speeds.split(","))
    sampler = BatchSampler(training_set, speed_factors, pitch_fraction, device)
    frontend = LogMelFrontend(mean_weight).to(device)
    model = EmbeddingModel().to(device)
    if initial_weights:
        model.import_arrays(np.load(initial_weights))
        model.eval()
    loss_function = MarginSoftmax(sampler.class_count).to(device)
    optimizers = build_optimizers(model, loss_function)

    checkpoint_path, first_step = out.with_suffix(".checkpoint"), 0
    stateful_parts = [model, loss_function, *optimizers]
    if checkpoint_path.exists():
        first_step, states = torch.load(checkpoint_path, map_location=device)
        for part, state in zip(stateful_parts, states, strict=True):
            part.load_state_dict(state)

    start_time = time.monotonic()
    for step in range(first_step, steps):
        rng = np.random.default_rng([seed, step])  # A resumed run sees the same batches.
        torch.manual_seed(int(rng.integers(2**62)))
        progress = step / steps
        ramp = min(progress / 0.3, 1)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * min((step + 1) / 100, 1, (1 - progress) / 0.7)

        seconds = float(rng.choice(CROP_SECONDS))
        crops, classes = sampler.sample_batch(batch_size, round(seconds * SAMPLE_RATE), rng)
        augmented = torch.rand(len(crops), device=device).argsort()
        augmented = augmented[: round(AUGMENTED_FRACTION * len(crops))]
        crops[augmented] = simulate_channels(crops[augmented], sounds)
        features = mask_frequencies(frontend(crops))
        # bfloat16 is much slower than float32 on most CPUs.
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            embeddings = model(features)
        margin = ramp * min(MARGIN_PER_SECOND * seconds, MAX_MARGIN)
        loss = loss_function(embeddings.float(), classes, 16 + 14 * ramp, margin)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

        if (step + 1) % CHECKPOINT_INTERVAL == 0:
            elapsed = time.monotonic() - start_time
            print(f"step {step + 1}: loss {loss.item():.2f} on {seconds} s crops, {elapsed:.0f} s")
            temporary_path = checkpoint_path.with_suffix(".partial")
            torch.save((step + 1, [part.state_dict() for part in stateful_parts]), temporary_path)
            temporary_path.replace(checkpoint_path)

    settings = {"filters": build_mel_filters(), "shapes": LAYERS, "mean_weight": mean_weight}
    np.savez(out, **settings, **model.export_arrays())
    checkpoint_path.unlink(missing_ok=True)


if __name__ == "__main__":
    typer.run(train_embedding)
