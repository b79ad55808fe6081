"""What the manifests expect of the image. `make kuberay` writes the same into kuberay/Dockerfile."""

PYTHON_VERSION = "3.11"
RAY_VERSION = "2.61.0"
USER_ID = 1000
