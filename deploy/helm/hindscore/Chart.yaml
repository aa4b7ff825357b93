apiVersion: v2
name: hindscore
description: Tells you when a classifier has stopped finding the cases that matter.
type: application
version: 0.1.0
appVersion: "0.1.0"
