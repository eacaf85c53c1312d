cmake_minimum_required(VERSION 3.20)
project(covidnets LANGUAGES CXX)
