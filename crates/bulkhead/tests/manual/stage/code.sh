cat >analysis.py <<'END'
import csv, pathlib, statistics
mean = statistics.fmean(float(row["cost"]) for row in csv.DictReader(open("sales.csv")))
pathlib.Path("mean.txt").write_text(str(mean))
mean
END
