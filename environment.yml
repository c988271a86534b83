# From this folder: conda env create -f environment.yml && conda activate fp8-course
# Then, for Transformer Engine on an NVIDIA GPU: python -m helpers install-te
name: fp8-course
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  # Everything else comes from pip: install-te compiles against the CUDA in torch's wheels.
  - pip:
      - -r requirements.txt
