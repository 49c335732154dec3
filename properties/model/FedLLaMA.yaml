backbone: LLaMA
