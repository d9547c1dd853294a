def test_it_lists_inputs_outputs_and_layers(sartor, write_model):
    outcome = sartor("inspect", write_model(["N", 8], "Relu"))
    assert outcome.status == 0
    lines = [line.split() for line in outcome.out.splitlines()]
    assert ["x", "float32[N,", "8]"] in lines
    assert ["Relu", "cpu", "y"] in lines


def test_it_prints_code_for_another_processor(sartor, write_model, monkeypatch):
    monkeypatch.delenv("SARTOR_ISA", raising=False)
    model = write_model([4, 8], "Add", inputs=("a", "b"))
    assert "fadd\tv" in sartor("inspect", model, "--asm", "--target", "cortex-a76").out
    assert "zmm" in sartor("inspect", model, "--asm", "--target", "x86-64-v4").out


def test_it_says_when_half_precision_is_not_to_be_had(sartor, write_model, monkeypatch):
    monkeypatch.delenv("SARTOR_ISA", raising=False)
    options = ("--asm", "--target", "cortex-a53", "--precision", "half")
    outcome = sartor("inspect", write_model([8], "Relu"), *options)
    assert outcome.status == 0
    assert "keeps float32" in outcome.err


def test_a_target_needs_to_be_known_and_used(sartor, write_model):
    model = write_model([8], "Relu")
    assert sartor("inspect", model, "--asm", "--target", "z80").is_refusal("z80", "cortex-a76")
    assert sartor("inspect", model, "--target", "cortex-a76").is_refusal("--asm")
