module github.com/crilens/crilens

go 1.26.0
