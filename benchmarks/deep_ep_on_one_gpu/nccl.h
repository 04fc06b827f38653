// DeepEP includes this. nccl_device.h has all that it needs here.
