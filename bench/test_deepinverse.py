import copy
import functools

import pytest
import torch

import pycsx
from bench import peers
from bench.test_deepcodec import LENGTH, compare_training, make_chunked_peers, verify_outputs
from pycsx import models, sensing
from pycsx.evaluation.benchmarks import fft_convolution
from pycsx.serialization import convert_to_onnx

FFT_SIZE = LENGTH + 64


@functools.cache
def train_model():
    """Train briefly on random walks, so that no layer is zero and the residual check is on."""
    A, x = sensing.Gaussian(154, LENGTH), torch.randn(1024, LENGTH).cumsum(dim=1)
    pycsx.fit(model := models.DeepInverse(A), x, epochs=1, calibration=0)
    return model, A(x), x


@functools.cache
def export_graph():
    model, y, _ = train_model()
    return convert_to_onnx(model.to_torch(), y[:2])


def make_inference_peers(model, y):
    """The peers, to be called in inference mode. On a batch, direct convolution is far slower."""
    stock = model.to_torch()
    engines = peers.make_graph_peers(export_graph(), y) if len(y) <= 16 else {}
    with torch.inference_mode():
        weights, biases = zip(*model.layers(), strict=True)
        stack = fft_convolution.make_conv_stack(weights, biases, [0.01] * 4 + [1], FFT_SIZE)
        (input_offset, input_scale), (output_offset, output_scale) = model.normalization.tolist()

        def run_with_fft(y):
            estimate = model.start(y)
            output = stack((estimate[:, None] - input_offset) / input_scale)[:, 0]
            return estimate + model.project_to_null_space(output * output_scale + output_offset)

        engines |= make_chunked_peers("torch", stock, y, [64])
        return engines | make_chunked_peers("torch.fft", run_with_fft, y, [16, 32, 64, 256])


@pytest.mark.filterwarnings("ignore::pycsx.models.UnexplainedWarning")
@pytest.mark.parametrize("batch", [1024, 16, 1], ids="batch {}".format)
def test_inference(compare_with_peers, batch):
    model, y, _ = train_model()
    engines = make_inference_peers(model, y := y[:batch])
    with torch.inference_mode():
        compare_with_peers(lambda: model(y), verify_outputs(engines, model(y)), batch)


@pytest.mark.parametrize("batch", [256, 32], ids="batch {}".format)
def test_training_step(compare_with_peers, batch):
    model, y, x = train_model()
    compare_training(
        compare_with_peers, copy.deepcopy(model).train(), y[:batch], x[:batch], FFT_SIZE
    )
