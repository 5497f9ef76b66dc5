"""MRI reconstruction and its calibration. `pycsx.imaging` exports the public names."""
