"""Scripts and styles that the operator page and the reports share."""

from importlib.resources import files
from pathlib import Path

ASSETS_DIRECTORY = Path(__file__).parent
# Plant networks have no internet access, so plotly.js comes from its Python package.
PLOTLY_PATH = Path(str(files("plotly") / "package_data" / "plotly.min.js"))
