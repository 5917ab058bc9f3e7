"""Makes transformers' Mamba models train right with adapters, padding and packing.

    on_import.py    what `import mamba_ssm` does
    families.py     which classes are meant, and how their `forward` gets wrapped
    description.py  what a mixer computes
    mixers.py       a mixer's forward, for the calls that its own would get wrong
    norm_groups.py  the gated norm, in releases where it ignores n_groups
    packed_mask.py  how documents travel from a model to its layers
    models.py       a model's and an attention layer's forward, for packed batches
    on_cpu.py       keeps a CPU's tensors from the kernels
    hub.py          keeps the Hub's copy of the kernels out
    falcon_copy.py  keeps transformers 4's own copy out

Nothing here imports transformers. MAMBA_TRANSFORMERS_HOOKS=0 turns all of it off.
"""
