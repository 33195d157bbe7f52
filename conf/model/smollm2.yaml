name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a folder
revision: null
adapter: null  # a LoRA checkpoint: a hub name or a folder
dtype: float32  # or bfloat16, float16, or auto: the checkpoint's own on a GPU
quantization_config: null  # nf4 or int8, by bitsandbytes; or a _target_, such as transformers.TorchAoConfig
device: null  # null: the GPU if there is one
tensor_parallel: 1  # N: split the model over the N processes of torchrun
trust_remote_code: false  # true: run the Python code that comes with the checkpoint
chat_template: true  # wrap each text in the model's chat template, if it has one
