"""`yurthub install` and `uninstall`: putting a hub under a running kubelet, and taking it out again.

Both are one `transaction`. What the files were is saved first, and is put back if the hub or kubelet does not
come back, or by the next run if the power failed. Even enabling a unit is only a file, so `plan` can say all
that will change, and the `record` can hold all that there was before.
"""
