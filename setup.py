from setuptools import find_packages, setup

# setup.cfg has the rest. It cannot both find packages and map bundles/ into one.
setup(
    packages=[*find_packages(include=["monai_gen", "monai_gen.*"]), "monai_gen.bundles"],
    package_dir={"monai_gen": "monai_gen", "monai_gen.bundles": "bundles"},
)
