"""The lr range test (Smith 2017), behind `mmoptim find-lr`."""
