"""Compress an ECG so that no frame has a PRD above 5%.

python examples/ecg.py mitbih.npz 100.hea

The first file holds `signals`, a row of ADC counts for each of its `records`; the second is any
WFDB record at 360 Hz. Both are from the MIT-BIH Arrhythmia Database (Moody and Mark, PhysioNet).
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

from pycsx import io, telemetry

data = np.load(sys.argv[1])
training_signals = data["signals"][data["records"] != 100]
model = telemetry.train(training_signals, rate=360, units="5uV", epochs=2, progress=True)
print(telemetry.encode(sys.argv[2], model, "ecg.csx", max_error=5))
original, decoded = io.read(sys.argv[2]).recording(), telemetry.decode("ecg.csx", model)

plt.plot(np.arange(1500) / decoded.rate, np.stack([original[0, :1500], decoded[0, :1500]], axis=1))
plt.gca().set(xlabel="seconds", ylabel=decoded.units[0])
plt.legend(["recorded", "decoded"])
plt.savefig("ecg.png")
