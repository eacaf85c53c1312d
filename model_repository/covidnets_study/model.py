from covidnets.server.steps.study import Study

TritonPythonModel = Study
