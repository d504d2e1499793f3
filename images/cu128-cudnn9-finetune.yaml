extends: cu128-cudnn9-torch2.10
description: PyTorch 2.10 with its vision, audio and video libraries, transformers, peft and bitsandbytes
packages: [torchvision, torchaudio, torchcodec, transformers, peft, bitsandbytes]
probes:
  lora: |
    python - <<'END'
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    tokens = torch.arange(8)[None]
    before = model(input_ids=tokens, labels=tokens).loss
    before.backward()
    optimizer.step()
    assert model(input_ids=tokens, labels=tokens).loss < before
    END
