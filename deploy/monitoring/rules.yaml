groups:
  - name: covidnets
    rules:
      - record: covidnets:uncertain_studies:share
        expr: >-
          sum(increase(covidnets_studies_total{label="uncertain"}[1h]))
          / sum(increase(covidnets_studies_total[1h]))
      - alert: CovidNetsOftenUncertain
        expr: covidnets:uncertain_studies:share > 0.3
        for: 1h
        annotations:
          summary: Over 30% of studies are uncertain, against at most 15% of validation studies. The scans may have changed.
