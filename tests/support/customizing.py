"""Changes to every Python process of a job, such as hiding what is installed."""


def customize(folder, code):
    """Variables that put the folder on the path, and make every process run the code first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": folder}


def hide(*modules):
    """Code after which these modules cannot be imported."""
    return f"import sys\nsys.modules.update(dict.fromkeys({modules}))\n"
