import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pycsx
from pycsx.models import LISTA, PCA, DeepCodec, LinearMMSE
from pycsx.sensing import Gaussian
from pycsx.serialization import compute_fingerprint
from pycsx.training import TrainingInterrupted
from pycsx.training.checkpoint import Checkpoint
from pycsx.training.splits import split_holdout
from tests.helpers import (
    compute_error,
    make_smooth_signals,
    make_sparse_signals,
    measure_with_noise,
)


def make_small_codec(seed=0, **options):
    torch.manual_seed(seed)
    return DeepCodec(4, taps=9, **options)


@pytest.mark.parametrize("all_relu", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_training_beats_block_means_from_any_seed(seed, all_relu):
    x, test_signals = make_smooth_signals(600, 128).split(500)
    torch.manual_seed(seed)
    codec = DeepCodec(8, all_relu=all_relu)
    pycsx.fit(codec, x, epochs=20, seed=seed)
    means = test_signals.view(100, 16, 8).mean(dim=2).repeat_interleave(8, dim=1)
    assert compute_error(codec(test_signals), test_signals) < compute_error(means, test_signals)


@pytest.mark.parametrize(("scale", "offset"), [(1e-25, 0), (1e25, 0), (1, 300), (1e-3, 1e6)])
def test_any_scale_and_offset(scale, offset):
    x = make_smooth_signals(200).double()
    plain, rescaled = make_small_codec(), make_small_codec()
    pycsx.fit(plain, x, epochs=15)
    pycsx.fit(rescaled, x * scale + offset, epochs=15)
    assert compute_error((rescaled(x * scale + offset) - offset) / scale, x) < 1.2 * compute_error(
        plain(x), x
    )


def test_channels_in_different_units_and_integer_samples():
    x = (make_smooth_signals(200, 63, (2,)) * torch.tensor([[100], [3000]])).short().numpy()
    codec = make_small_codec(channels=2)
    pycsx.fit(codec, x, epochs=30)
    assert (np.std(codec(x) - x, axis=(0, 2)) < 0.15 * np.std(x, axis=(0, 2))).all()


def test_best_weights_are_kept():
    codec, x = make_small_codec(), make_smooth_signals(100)
    pycsx.fit(codec, x, epochs=10)
    before = codec(x)
    with pytest.warns(UserWarning, match="diverged .* weights from epoch 0 "):
        history = pycsx.fit(codec, x, epochs=2, learning_rate=100)
    assert history.best_epoch == 0
    assert torch.equal(codec(x), before)


def test_held_out_groups_do_not_affect_the_weights():
    x, patients = make_smooth_signals(100), np.repeat(list("abcde"), 20)
    first, second = make_small_codec(), make_small_codec()
    held_out = pycsx.fit(first, x, epochs=1, groups=patients).validation_indices
    assert len(held_out) == 20
    assert len(set(patients[held_out])) == 1
    x[held_out] = x[held_out].flip(1) * 1.1
    pycsx.fit(second, x, epochs=1, groups=patients)
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@given(
    st.lists(st.integers(0, 6), min_size=2).filter(lambda g: len(set(g)) > 1), st.floats(0.01, 0.99)
)
def test_split_is_a_partition_by_group(groups, fraction):
    kept, held_out = split_holdout(len(groups), fraction, groups, seed=1)
    assert sorted([*kept.tolist(), *held_out.tolist()]) == list(range(len(groups)))
    assert min(len(kept), len(held_out)) > 0
    assert not {groups[i] for i in kept} & {groups[i] for i in held_out}


def test_resumes_to_the_same_weights(tmp_path, monkeypatch):
    x, path = make_smooth_signals(200), tmp_path / "run"
    whole, other_seed = make_small_codec(), make_small_codec()
    history = pycsx.fit(whole, x, epochs=6, seed=3)
    pycsx.fit(other_seed, x, epochs=6, seed=4)
    assert not torch.equal(whole.encoder, other_seed.encoder)

    def write_then_interrupt(self, state, force, write=Checkpoint.write):
        write(self, state, True)
        if len(state.history.training_loss) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "write", write_then_interrupt)
        pycsx.fit(make_small_codec(), x, epochs=6, seed=3, checkpoint=path)
    resumed = make_small_codec(seed=99)
    assert pycsx.fit(resumed, x, epochs=6, seed=3, checkpoint=path) == history
    assert torch.equal(resumed(x), whole(x))

    kept = path.read_bytes()
    with pytest.raises(ValueError, match="another model, data or settings"):
        pycsx.fit(resumed, x + 1, epochs=6, seed=3, checkpoint=path)
    assert path.read_bytes() == kept


def test_constant_signals():
    codec, x = make_small_codec(), torch.full((10, 16), 7.0)
    pycsx.fit(codec, x, epochs=2)
    torch.testing.assert_close(codec(x), x)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.tensor([[1.0], [torch.nan]]), {}, "NaN or infinity in 1 of 2 signals"),
        (torch.zeros(0, 8), {}, r"at least one signal, got shape \(0, 8\)"),
        (torch.zeros(8), {}, "validation needs at least 2 signals in x, got 1"),
        (torch.zeros(4, 8), {"groups": [1, 1, 1, 1]}, "at least 2 different groups"),
        (torch.zeros(4, 8), {"groups": [1, 2]}, r"groups must have shape \(4,\).*got \(2,\)"),
        (torch.zeros(4, 8), {"epochs": 0}, "epochs must be at least 1, got 0"),
        (torch.zeros(4, 8), {"validation": 1}, "validation must be at least 0 and under 1, got 1"),
    ],
)
def test_errors_name_the_argument(x, options, message):
    with pytest.raises(ValueError, match=message):
        pycsx.fit(make_small_codec(), x, **options)


def test_warns_of_a_loss_above_that_of_the_mean():
    A = (torch.rand(30, 60) < 0.5).float()
    with pytest.warns(UserWarning, match="worse than guessing the mean"):
        pycsx.fit(pycsx.models.LISTA(A, 4, "lamp"), make_sparse_signals(70, 60), epochs=1)


@pytest.mark.parametrize(
    "make_model", [lambda: PCA(32, 6), lambda: LinearMMSE(Gaussian(6, 32))], ids=["PCA", "LMMSE"]
)
def test_a_second_fit_of_a_model_without_parameters_equals_a_first(make_model):
    x, model, expected = 9 * torch.randn(200, 4) @ torch.randn(4, 32), make_model(), make_model()
    pycsx.fit(model, make_smooth_signals(200, 32))
    pycsx.fit(model, x)
    pycsx.fit(expected, x)
    assert compute_fingerprint(model) == compute_fingerprint(expected)
    with pytest.raises(ValueError, match="training signals"):
        pycsx.fit(model, x[:5] + 1)
    assert compute_fingerprint(model) == compute_fingerprint(expected)


def test_a_second_fit_of_a_network_fine_tunes_it():
    x, codec = make_smooth_signals(200), make_small_codec()
    first, second = (pycsx.fit(codec, x, epochs=5).validation_loss for _ in range(2))
    assert min(second) < second[0] == min(first) < first[0]


def test_ctrl_c_leaves_the_best_weights_and_a_calibration(tmp_path):
    class InterruptedLISTA(LISTA):
        step_count = 0

        def augment(self, x, generator):
            self.step_count += 1
            if self.step_count == 10:
                self.log_schedule_delta.data += 5
                signal.raise_signal(signal.SIGINT)
            return x

    x, model = make_sparse_signals(400, 40), InterruptedLISTA(Gaussian(20, 40), 3)
    with pytest.raises(TrainingInterrupted) as caught:
        pycsx.fit(model, x, snr_db=30, epochs=9, batch_size=68)
    assert len(caught.value.history.training_loss) == 2
    assert not model.training and model.log_schedule_delta.abs().max() < 1
    pycsx.save(model, tmp_path / "model")
    loaded = pycsx.load(tmp_path / "model")
    assert loaded.residual_threshold.isfinite()
    assert loaded.intervals(measure_with_noise(model.A, x, 30), 0.9).radius.median() < 1


@pytest.mark.parametrize("frame", [32, 128])
def test_deepcodec_trained_on_short_frames_is_as_accurate_on_long_signals(frame):
    x = torch.sin(torch.arange(1024) * torch.rand(150, 3, 1) * 0.15 + 7 * torch.rand(150, 3, 1))
    x, codec = x.sum(dim=1), DeepCodec(8)
    frames = x.view(-1, frame)
    for _ in range(2):
        pycsx.fit(codec, frames[:1200], epochs=12)
        assert compute_error(codec(x), x) < 1.2 * compute_error(codec(frames), frames)


def test_masked_training_data_is_refused():
    x = np.ma.masked_greater(make_smooth_signals(50).numpy(), 2)
    with pytest.raises(ValueError, match="x must be finite"):
        pycsx.fit(make_small_codec(), x)
    with pytest.raises(ValueError, match="no masked labels"):
        pycsx.fit(make_small_codec(), x.data, groups=np.ma.masked_equal(np.arange(50) % 5, 0))
