"""A torch module under the other inference engines, each set up for speed."""

import sys

import numpy as np
import onnxruntime
import torch

from pycsx.serialization import convert_to_onnx

# Importing OpenVINO reports usage over the network, unless it cannot find this package.
sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402

onnxruntime.disable_telemetry_events()


def make_onnxruntime_peer(graph, x, chunk_size=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph, options)
    if chunk_size:
        feeds = [{"x": chunk.numpy()} for chunk in x.split(chunk_size)]
        return lambda: np.concatenate([session.run(None, feed)[0] for feed in feeds])
    feed = {"x": x.numpy()}
    return lambda: session.run(None, feed)[0]


def make_openvino_peer(graph, x, chunk_size=None):
    core = openvino.Core()
    # By default OpenVINO drops to bfloat16 on processors that have it.
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    model = core.read_model(graph)
    model.reshape(list(x[:chunk_size].shape))
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    if chunk_size:
        chunks = [chunk.numpy() for chunk in x.split(chunk_size)]
        return lambda: np.concatenate([request.infer(c, share_inputs=True)[0] for c in chunks])
    request.set_input_tensor(openvino.Tensor(x.numpy(), shared_memory=True))
    return lambda: request.infer(share_outputs=True)[0]


def make_graph_peers(graph, x, chunk_size=None):
    """Both engines on an ONNX graph. `chunk_size` divides the batch, or exceeds it."""
    chunk_size = chunk_size if chunk_size and chunk_size < len(x) else None
    return {
        "onnxruntime": make_onnxruntime_peer(graph, x, chunk_size),
        "openvino": make_openvino_peer(graph, x, chunk_size),
    }


def make_engine_peers(module, x):
    return make_graph_peers(convert_to_onnx(module, x), x)


def apply_in_chunks(function, x, size):
    """Chunks that stay in cache are faster for torch than one large batch."""
    return torch.cat([function(chunk) for chunk in x.split(size)]) if len(x) > size else function(x)
