"""Train the VAD network in PyTorch.

    python recipes/neural/train_vad.py SPEECH... --sounds SOUNDS --work DIRECTORY --out vad.npz

Each SPEECH is a directory or manifest of clean speech, and all are sampled equally often. SOUNDS
is the directory that data_manifests/sounds.csv describes. The same command resumes a stopped run.
docs/frontend.md gives the command and the error rates of the packaged weights.
"""

import argparse
import csv
import pickle
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from tqdm import tqdm, trange
from vad_scenes import Scene, TrainingData, sample_batch
from vad_synthesis import (
    N_SAMPLES,
    RATE,
    synthesize_music,
    synthesize_sound,
    synthesize_stationary_noise,
)
from vad_tracks import (
    MAX_WORD_SECONDS,
    Track,
    create_singing_track,
    create_sound_track,
    create_speech_track,
    create_track,
    crop_randomly,
)

import speakerid as sid
from speakerid.data.audio import read_pieces
from speakerid.data.synthetic import SyntheticSpeaker
from speakerid.features import vad_network
from speakerid.files import atomic_write

SOUND_MANIFEST = Path(__file__).parents[2] / "data_manifests" / "sounds.csv"
CHECKPOINT_STEPS = 250
MINING_STEPS = 750  # The interval of hard-negative mining.
WARMUP_STEPS = 30
BATCHES_PER_STEP = 2  # Each has its own scene length.
CLIP_LOSS_WEIGHT = 0.3
CLIP_TOP_FRAMES = 8  # The mean logit of this many frames represents a clip.


class VadNetwork(torch.nn.Module):
    """The differentiable, batched equivalent of `vad_network.PackedNetwork`."""

    def __init__(self, layers: list[np.ndarray]) -> None:
        super().__init__()
        self.layers = torch.nn.ParameterList(
            torch.tensor(weights, dtype=torch.float32) for weights in layers
        )

    def forward(self, activations: torch.Tensor) -> torch.Tensor:
        """Map (batch, n_frames, N_INPUTS) inputs to (batch, n_frames) logits."""
        batch_size = len(activations)
        layers = list(self.layers)
        for weights in layers[: vad_network.N_STRIDED_LAYERS]:
            frame_pairs = activations.reshape(batch_size, activations.shape[1] // 2, -1)
            activations = _apply_affine(frame_pairs, weights).relu()
        n_steps = activations.shape[1]
        steps = torch.arange(n_steps, device=activations.device)
        residual_layers = layers[vad_network.N_STRIDED_LAYERS : -1]
        for weights, taps in zip(residual_layers, vad_network.RESIDUAL_TAPS, strict=True):
            indices = (steps[:, None] + steps.new_tensor(taps)).clamp(0, n_steps - 1)
            context = activations.index_select(1, indices.ravel()).reshape(batch_size, n_steps, -1)
            activations = activations + _apply_affine(context, weights).relu()
        return _apply_affine(activations, layers[-1]).reshape(batch_size, -1)

    def export_layers(self) -> list[np.ndarray]:
        """Return the weights in the layout of `LearnedVad.layers`."""
        return [weights.detach().cpu().numpy() for weights in self.layers]


def _apply_affine(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Apply an affine layer to (..., n_in) `values`. The last row of `weights` is the bias."""
    return functional.linear(values, weights[:-1].T, weights[-1])


def compute_loss(network: VadNetwork, batch: Scene, device: str) -> torch.Tensor:
    """Return the weighted sum of the frame-level and clip-level cross-entropy losses on `batch`."""
    scene_inputs = [vad_network.compute_inputs(energies) for energies in batch.energies]
    inputs = torch.from_numpy(np.stack(scene_inputs)).to(device)
    labels = torch.from_numpy(batch.labels).to(device)
    weights = torch.from_numpy(batch.weights).to(device)
    logits = network(inputs)
    frame_loss = functional.binary_cross_entropy_with_logits(logits, labels, weights)
    clip_logits = logits.topk(CLIP_TOP_FRAMES, dim=1).values.mean(dim=1)
    clip_loss = functional.binary_cross_entropy_with_logits(clip_logits, labels.amax(dim=1))
    return frame_loss + CLIP_LOSS_WEIGHT * clip_loss


def read_samples(audio: Path | sid.Recording) -> np.ndarray:
    """Decode a whole recording at `RATE`."""
    return np.concatenate(list(read_pieces(audio, RATE)))


def read_training_sounds(directory: Path) -> dict[str, list[np.ndarray]]:
    """Decode the sounds that the manifest marks for training, grouped by top-level directory."""
    sounds = defaultdict(list)
    for row in csv.DictReader(SOUND_MANIFEST.read_text().splitlines()):
        if row["use"] == "train":
            path = directory / row["path"]
            paths = sorted(path.iterdir()) if path.is_dir() else [path]
            sounds[row["path"].split("/")[0]] += map(read_samples, paths)
    return sounds


def create_training_data(
    corpora: list[list[sid.Recording]],
    sounds: dict[str, list[np.ndarray]],
    n_tracks: int,
    rng: np.random.Generator,
) -> TrainingData:
    """Create about `n_tracks` speech tracks, and as many nonspeech tracks."""
    data = TrainingData(sentences=[], words=[], singing=[], music=[], sounds=[], noises=[])
    add_speech_tracks(data, corpora, sounds["rooms"], n_tracks, rng)
    add_nonspeech_tracks(data, sounds, n_tracks, rng)
    return data


def add_speech_tracks(
    data: TrainingData,
    corpora: list[list[sid.Recording]],
    impulse_responses: list[np.ndarray],
    n_tracks: int,
    rng: np.random.Generator,
) -> None:
    """Append about `n_tracks` augmented sentences and words to `data`, and singing from them."""
    for _ in trange(n_tracks // 2, desc="Speech tracks", disable=None):
        if rng.random() < 0.08:  # The demo's synthetic speakers must be accepted too.
            samples = SyntheticSpeaker.from_seed(int(rng.integers(1 << 62))).synthesize(5, 0, RATE)
        else:
            corpus = corpora[rng.integers(len(corpora))]
            try:
                samples = read_samples(corpus[rng.integers(len(corpus))])
            except sid.AudioError as error:
                tqdm.write(f"Skipped {error}")
                continue
        is_word = len(samples) < MAX_WORD_SECONDS * RATE
        for _ in range(2):  # Decoding costs more than augmentation.
            excerpt = crop_randomly(samples, N_SAMPLES, rng)
            if track := create_speech_track(excerpt, impulse_responses, rng):
                (data.words if is_word else data.sentences).append(track)
        if track and not is_word and rng.random() < 0.6:
            data.singing.append(create_singing_track(excerpt, impulse_responses, rng))


def add_nonspeech_tracks(
    data: TrainingData, sounds: dict[str, list[np.ndarray]], n_tracks: int, rng: np.random.Generator
) -> None:
    """Append `n_tracks` recorded or synthetic sounds to `data`, and stationary noise tracks."""
    for _ in trange(n_tracks, desc="Nonspeech tracks", disable=None):
        category = rng.choice(
            ["events", "music", "ambience", "synthetic music", "synthetic"],
            p=[0.27, 0.2, 0.03, 0.05, 0.45],
        )
        if category == "synthetic":
            samples = synthesize_sound(rng)
        elif category == "synthetic music":
            samples = synthesize_music(rng).astype(np.float32)
        else:
            samples = sounds[category][rng.integers(len(sounds[category]))]
        data.sounds.append(create_sound_track(samples, sounds["rooms"], rng))
        if category.endswith("music"):
            data.music.append(data.sounds[-1])
    for _ in range(n_tracks // 20 + 1):
        data.noises.append(create_track(synthesize_stationary_noise(rng)))


def mine_hard_negatives(
    network: VadNetwork, tracks: list[Track], rng: np.random.Generator
) -> list[Track]:
    """Resample nonspeech `tracks` with replacement, favoring those with a high speech logit."""
    packed_network = vad_network.PackedNetwork(network.export_layers())
    max_logits = [
        packed_network.compute_logits(vad_network.compute_inputs(track.energies)).max()
        for track in tracks
    ]
    sampling_weights = 0.1 + torch.tensor(max_logits, dtype=torch.float64).sigmoid().numpy()
    indices = rng.choice(len(tracks), len(tracks), p=sampling_weights / sampling_weights.sum())
    return [tracks[index] for index in indices]


def train_network(network: VadNetwork, data: TrainingData, options: argparse.Namespace) -> None:
    """Optimize `network` with Muon, resuming from the checkpoint in ``options.work``."""
    optimizer = torch.optim.Muon(network.parameters(), momentum=0.9, weight_decay=0.03)
    checkpoint_path = options.work / "checkpoint.pt"
    first_step = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, map_location=options.device)
        network.load_state_dict(checkpoint["network"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        first_step = checkpoint["step"]

    losses = []
    for step in trange(first_step, options.steps, desc="Training", disable=None):
        rng = np.random.default_rng([options.seed, step])
        if step == first_step or step % MINING_STEPS == 0:
            mined_data = replace(data, sounds=mine_hard_negatives(network, data.sounds, rng))
        learning_rate_factor = min((step + 1) / WARMUP_STEPS, 1 - step / options.steps)
        optimizer.param_groups[0]["lr"] = options.learning_rate * learning_rate_factor
        optimizer.zero_grad()
        for _ in range(BATCHES_PER_STEP):
            loss = compute_loss(network, sample_batch(mined_data, rng), options.device)
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        if (step + 1) % CHECKPOINT_STEPS == 0:
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            with atomic_write(checkpoint_path) as temporary_path:
                torch.save(state | {"step": step + 1}, temporary_path)
            tqdm.write(f"Step {step + 1}: loss {np.mean(losses):.4f}")
            losses.clear()


def load_or_create_training_data(options: argparse.Namespace) -> TrainingData:
    """Return the tracks cached in ``options.work``, creating them on the first run."""
    path = options.work / "tracks.pickle"
    if path.exists():
        return pickle.loads(path.read_bytes())
    corpora = [list(sid.read_recordings(corpus)) for corpus in options.speech]
    sounds = read_training_sounds(options.sounds)
    rng = np.random.default_rng(options.seed)
    data = create_training_data(corpora, sounds, options.tracks, rng)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(pickle.dumps(data))
    return data


def initialize_layers(path: Path | None, seed: int) -> list[np.ndarray]:
    """Load the weights in `path`, or draw random ones if it is None."""
    if path is not None:
        with np.load(path) as arrays:
            return list(arrays.values())
    rng = np.random.default_rng(seed)
    return [rng.normal(0, 0.7 / np.sqrt(shape[0]), shape) for shape in vad_network.LAYER_SHAPES]


def main() -> None:
    """Parse the command line, train the network, and save its weights as float16."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("speech", type=Path, nargs="+", help="directories or manifests of speech")
    parser.add_argument("--sounds", type=Path, required=True, help="directory of nonspeech sounds")
    parser.add_argument("--work", type=Path, required=True, help="directory for checkpoints")
    parser.add_argument("--out", type=Path, required=True, help=".npz file to write")
    parser.add_argument("--initial-weights", type=Path, help=".npz file to fine-tune")
    parser.add_argument(
        "--tracks", type=int, default=6000, help="number of speech tracks, and of nonspeech tracks"
    )
    parser.add_argument("--steps", type=int, default=4500, help="optimizer steps")
    parser.add_argument("--learning-rate", type=float, default=0.005)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.set_num_threads(1)  # The matrices are too small to gain from more.
    options.work.mkdir(parents=True, exist_ok=True)
    try:
        data = load_or_create_training_data(options)
    except sid.SpeakerIdError as error:
        parser.exit(2, f"error: {error}\n")
    network = VadNetwork(initialize_layers(options.initial_weights, options.seed))
    train_network(network.to(options.device), data, options)
    np.savez(options.out, *(weights.astype(np.float16) for weights in network.export_layers()))
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
