"""The names that `import covidnets` offers."""

from covidnets.app.client import Client as Client
from covidnets.client.results import ExamResult as ExamResult
from covidnets.client.results import Prediction as Prediction
from covidnets.client.results import SliceResult as SliceResult
from covidnets.client.results import StudyResult as StudyResult
from covidnets.client.transport import Tls as Tls
from covidnets.reports.output import ResultsFolder as ResultsFolder
from covidnets.reports.output import write_output as write_output
from covidnets.scans.volumes import Volume as Volume
