import subprocess
import sys

import torch

from tests.helpers import ROOT

SCRIPT = """
import os, sys, torch, pycsx
from tests.helpers import make_smooth_signals, make_sparse_signals
rank, results = int(os.environ.get("RANK", 0)), {}
torch.manual_seed(0)
x, sparse = make_smooth_signals(100).double(), make_sparse_signals(46, 20).double()
torch.manual_seed(rank)  # fit broadcasts the weights of rank 0
codec = pycsx.models.DeepCodec(4, taps=9).double()
# The default optimizer would amplify rounding, through its eigenvectors.
codec.create_optimizer = lambda: pycsx.models.Model.create_optimizer(codec)
lista = pycsx.models.LISTA(pycsx.sensing.Gaussian(10, 20), 2).double()
pycsx.fit(codec, x, epochs=2, batch_size=15)
pycsx.fit(lista, sparse, snr_db=20, epochs=1, batch_size=4, validation=0.02)
torch.save([codec.state_dict(), lista.state_dict()], f"{sys.argv[1]}{rank}")
"""


def test_two_processes_train_as_one_does(tmp_path):
    (script := tmp_path / "train.py").write_text(f"import sys; sys.path[0] = {str(ROOT)!r}{SCRIPT}")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    for name, launcher in {"single": [], "shared": torchrun.split()}.items():
        subprocess.run(
            [sys.executable, *launcher, script, tmp_path / name], check=True, timeout=300
        )
    single, first, second = (torch.load(tmp_path / n) for n in ("single0", "shared0", "shared1"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, single, rtol=1e-6, atol=1e-8)
