name: diff
