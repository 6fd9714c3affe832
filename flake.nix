{
  description = "Fused Triton activation kernels for PyTorch";

  # Later builders want edition 6 of build.toml, under which this layout is unchecked.
  inputs.kernel-builder.url = "github:huggingface/kernels/8ac69fc542a4306eade0759ef7c45b4f2ae57df0";

  outputs =
    { self, kernel-builder }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
    };
}
